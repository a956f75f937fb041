"""Changing one instance of another library's class, and telling if others have done so."""

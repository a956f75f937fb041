"""From a call's inputs to its tokens: documents, the question, positions, overlap and padding."""

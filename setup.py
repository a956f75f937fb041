"""Lists the packages. All else is in pyproject.toml, which can't search a folder under a new name.

The links in lfattn/ are not followed, since a zip or a checkout on Windows has text files there.
"""

from setuptools import find_namespace_packages, setup

FOLDERS = {"lfattn": "lfattn", "lfattn.backends": "backends", "lfattn.kernels": "kernels"}

packages = set(FOLDERS)
for package, folder in FOLDERS.items():
    inner = find_namespace_packages(folder, exclude=["*__pycache__"])
    packages |= {f"{package}.{name}" for name in inner}

setup(packages=sorted(packages), package_dir=FOLDERS)

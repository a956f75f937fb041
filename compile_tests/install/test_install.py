"""Does what a stranger installs hold all of lfattn and nothing else, and run outside a checkout?"""

import importlib.metadata
import os
import shutil
import site
import subprocess
import sys

import pytest

from compile_tests.support.tools import copy_of_tree

FIRST_USE = """
import torch, transformers
config = transformers.BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=8)
with lfattn.use_backend("tvm"):
    model = lfattn.patch(transformers.BertModel(config))
    assert model(torch.ones(1, 900, dtype=torch.long)).last_hidden_state.isfinite().all()
"""
# No list names these, so they show that a new folder is installed, with or without `__init__.py`.
ADDED = ("lfattn/new/__init__.py", "backends/new/deeper/__init__.py", "kernels/new/module.py")
IMPORT_ADDED = "import lfattn.new, lfattn.backends.new.deeper, lfattn.kernels.new.module"
PIP = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation")


def call(*command, cwd, **environment):
    command = [str(word) for word in command]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


def python(*arguments, cwd, path=()):
    """With our dependencies, but without the .pth files that would find this checkout."""
    folders = os.pathsep.join(map(str, [*path, *site.getsitepackages()]))
    return call(sys.executable, "-S", *arguments, cwd=cwd, PYTHONPATH=folders)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    source = copy_of_tree(tmp_path_factory.mktemp("install") / "source")
    for name in ADDED:
        (source / name).parent.mkdir(parents=True)
        (source / name).touch()
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    call("git", *author, "commit", "--no-gpg-sign", "-m", "test", cwd=source)
    return source


def checkout(repository, folder, links="true"):
    call("git", "clone", "-c", f"core.symlinks={links}", repository, "checkout", cwd=folder)
    return folder / "checkout"


def checkout_without_links(repository, folder):
    source = checkout(repository, folder, links="false")
    assert (source / "lfattn" / "backends").is_file()
    return source


def archive(repository, folder):
    """As GitHub serves it."""
    call("git", "archive", "--prefix=main/", "-o", folder / "main.zip", "HEAD", cwd=repository)
    return folder / "main.zip"


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


def wheel_from_sdist(repository, folder):
    source = checkout(repository, folder)
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


@pytest.mark.sweep
@pytest.mark.parametrize("route", [archive, checkout_without_links, git_url, wheel_from_sdist])
def test_install(route, repository, tmp_path):
    target = tmp_path / "site"
    call(*PIP, "--no-compile", "--target", target, route(repository, tmp_path), cwd=tmp_path)
    shutil.rmtree(tmp_path / "checkout", ignore_errors=True)

    (found,) = importlib.metadata.distributions(path=[str(target)])
    info = f"lfattn-{found.version}.dist-info"
    assert {path.name for path in target.iterdir()} == {"lfattn", info, "bin"}
    assert (target / info / "licenses" / "LICENSE").is_file()
    assert found.metadata["License-Expression"] == "MIT"
    sources = call("git", "ls-files", "lfattn", "backends", "kernels", cwd=repository).split()
    expected = {x.removeprefix("lfattn/") for x in sources if not (repository / x).is_symlink()}
    package = target / "lfattn"
    assert {str(x.relative_to(package)) for x in package.rglob("*") if x.is_file()} == expected

    if route is archive:  # the others have the same files
        python("-c", IMPORT_ADDED + FIRST_USE, cwd=tmp_path, path=[target])
        printed = python(target / "bin" / "lfattn", "--version", cwd=tmp_path, path=[target])
        assert printed == f"lfattn {found.version}\n"


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("route", [checkout, checkout_without_links])
def test_editable_install(route, repository, tmp_path):
    source, target = route(repository, tmp_path), tmp_path / "site"
    call(*PIP, "--target", target, "--editable", source, cwd=tmp_path)
    (source / "backends" / "later.py").touch()
    code = f"""
import importlib.util, site
site.addsitedir({str(target)!r})
{IMPORT_ADDED}, lfattn.backends.later
print(importlib.util.find_spec("backends"), importlib.util.find_spec("examples"))
"""
    assert python("-c", code, cwd=tmp_path, path=[target]) == "None None\n"


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("route", [checkout, checkout_without_links])
def test_a_checkout_runs_with_nothing_installed(route, repository, tmp_path):
    """As `make gpu-check` needs, and the recipes, where the checkout hides an installed lfattn."""
    source = route(repository, tmp_path)
    printed = python("-c", f"{IMPORT_ADDED}; print(lfattn.kernels.new.__path__)", cwd=source)
    assert str(source) in printed
    assert not (source / "kernels" / "__init__.py").exists()  # transformers would import it

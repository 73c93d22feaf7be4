"""Each package declares public names that resolve, shadow no submodule and are imported on first use."""

import pkgutil
import subprocess
import sys
from importlib import import_module
from inspect import ismodule

import pytest
from pages import ROOT

PACKAGES = [".".join(path.parent.relative_to(ROOT).parts) for path in sorted(ROOT.glob("braintl/**/__init__.py"))]
TOP_LEVEL_PACKAGES = [name for name in PACKAGES if name.count(".") <= 1]


@pytest.mark.parametrize("package_name", [*TOP_LEVEL_PACKAGES, "braintl.data.readers"])
def test_public_names_resolve_and_shadow_no_submodule(package_name):
    if package_name == "braintl.networks":
        pytest.importorskip("torch")
    package = import_module(package_name)
    assert package.__all__
    assert not any(ismodule(getattr(package, name)) for name in package.__all__)
    assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & set(package.__all__)


def test_importing_every_package_loads_no_dependency():
    script = f"import sys, {', '.join(PACKAGES)}; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "torch", "typer"} & set(loaded_modules)

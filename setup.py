"""Build braintl from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"].split(),
    license_expression=settings["license"],
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["braintl", "braintl.*"]),
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in ("cluster", "deep", "dev", "bench")},
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["braintl=braintl._modidx:d"],
    },
)

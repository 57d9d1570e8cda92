"""Metadata is in pyproject.toml. This file only makes wheels carry configs/, inside the package, and the launchers."""

from setuptools import find_namespace_packages, find_packages, setup

recipe_folders = [f"mindtrain.configs.{name}" for name in find_namespace_packages("configs")]
launchers = [f"scripts/{name}.sh" for name in ("msrun_launcher", "modelarts", "interpreter")]

setup(
    packages=[*find_packages(include=["mindtrain*"]), "mindtrain.configs", *recipe_folders],
    scripts=[*launchers, "scripts/modelarts_boot.py"],
    package_dir={"mindtrain.configs": "configs"},
    package_data={"": ["*.html", "driver/*"]} | dict.fromkeys(["mindtrain.configs", *recipe_folders], ["*.*"]),
)

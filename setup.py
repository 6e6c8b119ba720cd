"""The C modules. Everything else is in pyproject.toml."""

from setuptools import Extension, setup

MODULES = ["feature_store._files", "feature_store._windows", "trainer._describe", "trainer._scoring"]
MODULES += ["job_submit.policy._choice", "job_submit.server._table"]
# The first three let loops vectorise. The last keeps results alike on processors that would fuse a multiply and an add.
FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"]

setup(
    ext_modules=[
        Extension(
            name,
            [name.replace(".", "/") + ".c"],
            include_dirs=["feature_store"],
            depends=["feature_store/buffers.h"],
            libraries=["m"],
            extra_compile_args=FLAGS,
            py_limited_api=True,
        )
        for name in MODULES
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

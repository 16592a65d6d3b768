"""Used only while the package is built."""

from setuptools.command.build_py import build_py


class BuildPy(build_py):
    """setuptools leaves data files out of an editable install, and `rankprobe.pth` is one."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            self.run_command("install_data")

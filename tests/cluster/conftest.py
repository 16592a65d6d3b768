"""These tests need root, for namespaces and mounts, and MinIO: `make test-clusters`."""

import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pyarrow.fs
import pytest
from hosts import wait_until

KEY, SECRET = "probe-test-key", "probe-test-secret"


class S3Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.endpoint = f"127.0.0.1:{unused.getsockname()[1]}"
        self._folder, self._process = folder, None
        (folder / "data/runs").mkdir(parents=True)

    def uri(self, name):
        return f"s3://{KEY}:{SECRET}@runs/{name}?region=us-east-1&scheme=http&endpoint_override={self.endpoint}"

    def files(self, name):
        filesystem, root = pyarrow.fs.FileSystem.from_uri(self.uri(name))
        found = filesystem.get_file_info(pyarrow.fs.FileSelector(root, recursive=True))
        return {info.path: filesystem.open_input_file(info.path).read() for info in found if info.is_file}

    def start(self):
        program = shutil.which("minio", path=f"{Path(sys.prefix, 'minio/bin')}:{os.environ['PATH']}")
        assert program, "MinIO is not installed. Run: make test-clusters"
        environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_CI_CD": "1", "HOME": self._folder}
        environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        command = [program, "server", "--quiet", "--address", self.endpoint, self._folder / "data"]
        self._process = subprocess.Popen(command, env=environment)
        wait_until(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return direct.open(f"http://{self.endpoint}/minio/health/cluster").status == 200
        except OSError:
            return False


@pytest.fixture(scope="session", autouse=True)
def private_spool(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("PROBE_SPOOL", str(folder := tmp_path_factory.mktemp("spool")))
        yield folder


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.stop()

"""No Docker engine is needed: this checks what docker-compose makes of the file."""

import json
import re
import subprocess

from tests.servers import ROOT, TOOLS


def test_the_services_are_pinned_checked_and_on_loopback():
    command = [TOOLS / "docker-compose", "--profile", "demo", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=ROOT))["services"]
    assert set(services) == {"master", "worker1", "worker2", "s3", "lab", "demo"}
    for name, service in services.items():
        assert name == "demo" or service["healthcheck"]["test"]
        assert "build" in service or re.search(r":\d+\.\d+$", service["image"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))

    scripts = re.findall(r"/opt/(cluster/\w+\.sh)", json.dumps(services))
    assert set(scripts) == {"cluster/master.sh", "cluster/worker.sh", "cluster/s3.sh"}
    assert all((ROOT / script).exists() for script in scripts)

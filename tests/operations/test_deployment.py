import json

import kubernetes_validate
import yaml

from tests.operations.programs import DOCKER, ROOT, run


def test_hadolint_passes_the_dockerfile():
    assert run("hadolint", ROOT / "Dockerfile") == ""


def test_compose_publishes_on_loopback_only_and_mounts_what_exists():
    services = json.loads(run("docker-compose", "config", "--format=json", cwd=ROOT))["services"]
    assert services.keys() == {"demur", "prometheus", "grafana"}
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all((ROOT / v["source"]).is_dir() for v in service["volumes"] if v["type"] == "bind")


def test_the_manifests_fit_the_kubernetes_schema():
    manifests = list(yaml.safe_load_all(run("kustomize", "build", DOCKER / "kubernetes")))
    kinds = {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}
    assert {manifest["kind"] for manifest in manifests} == kinds
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.34", strict=True)


def test_the_service_does_not_set_the_pods_port_variable():
    deployment = yaml.safe_load((DOCKER / "kubernetes/deployment.yaml").read_text())
    assert deployment["spec"]["template"]["spec"]["enableServiceLinks"] is False

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, autoscaler.yaml, disruption-budget.yaml]
labels:
  - pairs: {app.kubernetes.io/name: demur}
    includeSelectors: true
# Name the image that you have built and pushed.
images:
  - {name: demur, newName: registry.example.com/demur, newTag: 0.1.0}

# Needs the KubeRay operator, the NVIDIA device plugin, and a secret (see docs/cluster.md):
#   kubectl apply -k cluster/deploy/kuberay
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ledger.yaml
  - ray-cluster.yaml
  - nightly.yaml
  - dashboard.yaml
configMapGenerator:
  - name: fleettune-nightly
    files: [nightly-bench.yaml]

apiVersion: v2
name: rljob
description: A Kubernetes operator for distributed reinforcement learning
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
annotations:
  rljob.dev/tested-with: Kubernetes 1.34, KubeRay 1.5 and 1.8, Kueue 0.17

apiVersion: v2
name: rljob
description: A Kubernetes operator for distributed reinforcement learning
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"

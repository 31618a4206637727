# Tests every change. A tag vVERSION also publishes the images and the chart.
#
# Publishing needs the repository variable REGISTRY, such as registry.example.com/team, and the secrets
# REGISTRY_USER and REGISTRY_PASSWORD.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      CI: "true"
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: make lint
      - run: make rig
      - run: .venv/bin/python -m pytest tests/unit tests/integration
        env:
          RLJOB_TEST_CHROMIUM: /usr/bin/google-chrome

  # The runners have cgroup v2, and the project's own test cluster needs v1. So the fault and sandbox tests skip here.
  cluster:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        kuberay: [1.5.1, 1.8.0]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - uses: helm/kind-action@v1
        with:
          cluster_name: rljob
          kubeconfig: ${{ runner.temp }}/kind.yaml
      - name: Install KubeRay, and load the images
        env:
          KUBECONFIG: ${{ runner.temp }}/kind.yaml
          KUBERAY: ${{ matrix.kuberay }}
        run: |
          helm install kuberay kuberay-operator --repo https://ray-project.github.io/kuberay-helm --version "$KUBERAY" --wait
          images/build
          version=$(sed -n 's/^appVersion: //p' helm/rljob/Chart.yaml)
          kind load docker-image --name rljob localhost/rljob-{operator,workload}:"$version"
          docker system prune --all --force
      - run: make e2e
        env:
          RLJOB_TEST_KUBECONFIG: ${{ runner.temp }}/kind.yaml

  publish:
    if: github.ref_type == 'tag'
    needs: [test, cluster]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - name: Log in
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          NAME: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printenv PASSWORD | docker login "${REGISTRY%%/*}" --username "$NAME" --password-stdin
          printenv PASSWORD | helm registry login "${REGISTRY%%/*}" --username "$NAME" --password-stdin
      - name: Publish
        env:
          REGISTRY: ${{ vars.REGISTRY }}
        run: |
          chart=$(scripts/package-chart "$REGISTRY" "${GITHUB_REF_NAME#v}")
          images/build "$REGISTRY"
          helm push "$chart" "oci://$REGISTRY/charts"

name: Prepare
description: Makes room on a runner, and installs what the tests need.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0  # For bubblewrap.
        sudo apt-get update -qq
        sudo apt-get install -y -qq bubblewrap busybox-static libnuma-dev strace
    - uses: mamba-org/setup-micromamba@v2
    - uses: actions/cache@v4
      with:
        path: |
          ~/.cache/rljob
          !~/.cache/rljob/vllm-*
        key: tools-${{ github.job }}-${{ hashFiles('tests/rig/versions') }}

# The tests and the benchmark on the real Firecracker, with the nested KVM of a hosted runner.
name: Firecracker

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Each has a runner of its own, so a failed test still leaves a report.
  firecracker:
    name: ${{ matrix.job }}
    strategy:
      fail-fast: false
      matrix:
        job: [test, bench]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # Some tests build the first release's agent.
          persist-credentials: false

      # Without KVM, the steps below would emulate. The device keeps its mode, since they run as root.
      - name: Enable KVM
        run: |
          if grep -qw vmx /proc/cpuinfo; then module=kvm_intel
          elif grep -qw svm /proc/cpuinfo; then module=kvm_amd
          else echo '::error::This runner has no nested virtualization.' && exit 1
          fi
          test -c /dev/kvm || sudo modprobe "$module"
          test -c /dev/kvm

      - name: Test
        if: matrix.job == 'test'
        run: sudo scripts/test --firecracker

      - name: Benchmark
        if: matrix.job == 'bench'
        run: |
          sudo scripts/bootstrap --node
          sudo AENV_VMM=firecracker .venv/bin/aenv bench --report report.md

      # A benchmark that fails or is interrupted leaves a report too.
      - name: Show the report
        if: always() && hashFiles('report.md') != ''
        run: cat report.md >>"$GITHUB_STEP_SUMMARY"

      - name: Upload the report
        if: always() && hashFiles('report.md') != ''
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: report
          path: report.md
          if-no-files-found: error

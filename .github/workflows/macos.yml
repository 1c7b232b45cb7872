name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15 # arm64
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.15"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        id: install
        run: |
          python -m pip install -e ".[test]"
          python -m playwright install chromium
          sudo safaridriver --enable
      - name: Check the kernels on this GPU
        run: mlx-run doctor
      - name: Test
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: python -m pytest
        env:
          TEST_IN_SAFARI: "1" # the page, in WebKit
      - name: Start the real panel
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: python -m pytest tests/app/menubar/test_panel.py
        env:
          MLX_RUN_TEST_PANEL: "1"

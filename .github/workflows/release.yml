# Builds and tries the packages for Linux, Windows and macOS. A tag such as v0.1.0 also drafts a release with them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  package:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, windows-2022, macos-14]
    runs-on: ${{ matrix.system }}
    env:
      MACOSX_DEPLOYMENT_TARGET: "11.0"
      # Players' machines need not have Visual C++'s runtime.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C target-feature=+crt-static
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup update --no-self-update stable && rustup default stable
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
      - if: runner.os == 'Linux'
        run: scripts/package && scripts/test-hosts
      - if: runner.os != 'Linux'
        name: Build the packages
        run: |
          cargo build --release --locked -p engine -p engine-cli
          python -m pip install wheel
          python release/package.py target/release target/packages
      - if: runner.os != 'Linux'
        name: Run the first examples on them
        run: |
          root=$PWD
          mkdir ../trial && cd ../trial
          cmake -E tar xf "$(find "$root/target/packages" -name '*.zip' -o -name '*.tar.gz')"
          mv libengine-* prefix
          export PATH=$PWD/prefix/bin:$PATH
          model=$(engine-cli fetch HuggingFaceTB/SmolLM2-135M-Instruct)
          cmake -S "$root/bindings/cpp" -B cpp -DCMAKE_PREFIX_PATH="$PWD/prefix"
          cmake --build cpp --config Release
          PATH=cpp:cpp/Release:$PATH example "$model" | grep Paris
          python -m pip install "$root"/target/packages/*.whl
          python "$root/bindings/python/example.py" "$model" | grep Paris
          npm install "$root"/target/packages/*.tgz
          cp "$root/bindings/node/example.js" example.mjs
          node example.mjs "$model" | grep Paris
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: target/packages/*
          if-no-files-found: error

  draft:
    if: startsWith(github.ref, 'refs/tags/')
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          ls libengine-"${GITHUB_REF_NAME#v}"-*  # The tag must name the version in Cargo.toml.
          sha256sum libengine-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes libengine-* SHA256SUMS

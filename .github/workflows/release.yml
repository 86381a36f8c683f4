# Builds and tries the packages for Linux, Windows and macOS, and builds the library for Linux on Arm, Android and
# iOS. A tag such as v0.1.0 also drafts a release with them.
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
        run: scripts/package && scripts/test-hosts cli c cpp go node python csharp rust love old_glibc
      - if: runner.os != 'Linux'
        name: Build the packages
        run: |
          cargo build --release --locked -p engine -p engine-cli -p engine-godot
          python release/package.py target/release target/packages
      - if: runner.os != 'Linux'
        name: Run the first examples on them
        run: |
          root=$PWD
          mkdir ../trial && cd ../trial
          cmake -E tar xf "$(find "$root/target/packages" -name 'libengine-[0-9]*.zip' -o -name '*.tar.gz')"
          mv libengine-* prefix
          export PATH=$PWD/prefix/bin:$PATH
          model=$(engine-cli fetch HuggingFaceTB/SmolLM2-135M-Instruct)
          cmake -S "$root/bindings/cpp" -B cpp -DCMAKE_PREFIX_PATH="$PWD/prefix"
          cmake --build cpp --config Release
          PATH=cpp:cpp/Release:$PATH example "$model" | grep Paris
          python -m pip install "$root"/target/packages/*.whl
          python "$root/bindings/python/example.py" "$model" | grep Paris
          npm install "$root"/target/packages/libengine-*.tgz
          cp "$root/bindings/node/example.js" example.mjs
          node example.mjs "$model" | grep Paris
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: target/packages/*
          if-no-files-found: error

  linux-arm:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/package --arm && scripts/test-arm-packages
      - uses: actions/upload-artifact@v4
        with:
          name: linux-arm
          path: target/packages/*
          if-no-files-found: error

  phones:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: android-arm64, system: ubuntu-24.04, target: aarch64-linux-android, library: libengine.so }
          - { name: ios-arm64, system: macos-14, target: aarch64-apple-ios, library: libengine.a }
    runs-on: ${{ matrix.system }}
    env:
      IPHONEOS_DEPLOYMENT_TARGET: "13.0"
    steps:
      - uses: actions/checkout@v5
      - run: rustup update --no-self-update stable && rustup default stable && rustup target add ${{ matrix.target }}
      - if: matrix.name == 'android-arm64'
        name: Use the NDK's tools, for Android 9 and for pages of 16 KiB
        run: |
          tools=$ANDROID_NDK_LATEST_HOME/toolchains/llvm/prebuilt/linux-x86_64/bin
          {
            echo "CARGO_TARGET_AARCH64_LINUX_ANDROID_LINKER=$tools/aarch64-linux-android28-clang"
            echo "CARGO_TARGET_AARCH64_LINUX_ANDROID_RUSTFLAGS=-Clink-arg=-Wl,-z,max-page-size=16384"
            echo "CC_aarch64_linux_android=$tools/aarch64-linux-android28-clang"
            echo "AR_aarch64_linux_android=$tools/llvm-ar"
          } >>"$GITHUB_ENV"
      - run: cargo build --release --locked -p engine --target ${{ matrix.target }}
      - name: Pack the library with its headers
        run: |
          name=libengine-$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)-${{ matrix.name }}
          mkdir -p "$name"/{include,lib}
          cp include/libengine.h bindings/cpp/libengine.hpp "$name/include"
          cp target/${{ matrix.target }}/release/${{ matrix.library }} "$name/lib"
          cp LICENSE-* "$name"
          tar czf "$name.tar.gz" "$name"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: libengine-*.tar.gz
          if-no-files-found: error

  draft:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [package, linux-arm, phones]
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
          sha256sum -- *libengine* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes ./*libengine* SHA256SUMS

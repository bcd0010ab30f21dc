# A tag such as v0.1.0 makes a draft release. Run by hand, it only builds the archives.
name: release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  manifest:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Hold the tag to the version
        run: |
          package=$(cargo metadata --no-deps --format-version 1 | jq '.packages[] | select(.name == "sconce")')
          version=$(jq -r .version <<< "$package")
          if [ "$GITHUB_REF_TYPE" = tag ] && [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, and Cargo.toml says $version."
            exit 1
          fi

  build:
    needs: manifest
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest Ubuntu on offer, so that the binary needs no recent glibc.
          - { runner: ubuntu-22.04, platform: linux-x86_64, binary: sconce }
          # NVIDIA's libraries are found at run time, so this needs no toolkit.
          - { runner: ubuntu-22.04, platform: linux-x86_64-cuda, binary: sconce, features: cuda }
          - { runner: ubuntu-22.04-arm, platform: linux-aarch64, binary: sconce }
          - { runner: macos-15, platform: macos-aarch64, binary: sconce }
          - { runner: windows-2022, platform: windows-x86_64, binary: sconce.exe }
    runs-on: ${{ matrix.runner }}
    env:
      SCONCE: target/release/${{ matrix.binary }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo build --release --locked --bin sconce --features '${{ matrix.features }}'
      - name: Check that it names its back end
        if: matrix.features
        run: |
          "$SCONCE" --version | grep '${{ matrix.features }}'
      - name: Download a model and answer with it
        run: |
          "$SCONCE" ask -m smollm2-135m --temperature 0 --max-tokens 32 'What is the capital of France?' < /dev/null > answer.txt
          grep Paris answer.txt
      - run: tools/archive.sh "$SCONCE" ${{ matrix.platform }} dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist/*
          if-no-files-found: error

  publish:
    needs: build
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Make a draft release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum sconce-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes sconce-* SHA256SUMS

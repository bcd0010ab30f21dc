# Linux runs all of .ci/run. GitHub's own Macs have a virtual GPU that cannot run the shaders, so there they are only
# compiled. To run them, set the repository variable METAL_RUNNER to the label of a Mac with a real GPU.
name: ci

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  linux:
    name: Linux
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      # .ci/run would install these itself, but only as root.
      - run: sudo apt-get update && sudo apt-get install --yes qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
      - run: .ci/run

  macos:
    name: ${{ vars.METAL_RUNNER && 'macOS, with Metal' || 'macOS, without Metal' }}
    runs-on: ${{ vars.METAL_RUNNER || 'macos-15' }}
    env:
      # If it is not empty, the reference cases run on the build's GPU.
      SCONCE_REQUIRE_GPU: ${{ vars.METAL_RUNNER }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy
      - run: cargo clippy --locked --all-targets -- -D warnings
      - run: cargo test --locked --no-fail-fast
      - name: Compile every shader with Apple's compiler
        run: |
          # From Xcode 26, the compiler is a download of its own.
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          cargo test --locked --lib -- --ignored tests::compilers
      - if: vars.METAL_RUNNER
        run: cargo test --locked --no-fail-fast --lib -- --ignored
      - if: ${{ !vars.METAL_RUNNER }}
        run: echo "::notice::Metal was compiled, but its tests need a real GPU. Name such a runner in the variable METAL_RUNNER."

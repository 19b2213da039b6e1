name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: cargo test --locked

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: test
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}

  binaries:
    needs: release
    permissions:
      contents: write
    strategy:
      matrix:
        include:
          - { os: ubuntu-24.04, name: linux-x86_64, binary: cifar, flags: "" }
          - { os: ubuntu-24.04-arm, name: linux-aarch64, binary: cifar, flags: "" }
          - { os: macos-latest, name: macos-arm64, binary: cifar, flags: "" }
          - { os: windows-latest, name: windows-x86_64, binary: cifar.exe, flags: "-C target-feature=+crt-static" }
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      # Zig's linker targets glibc 2.28, which is older than the runner's.
      - if: runner.os == 'Linux'
        run: |
          python3 -m venv "$RUNNER_TEMP/zig"
          source "$RUNNER_TEMP/zig/bin/activate"
          pip install cargo-zigbuild ziglang
          target=$(uname -m)-unknown-linux-gnu
          cargo zigbuild --locked --release --target "$target.2.28"
          cp "target/$target/release/cifar" target/release/
      - if: runner.os != 'Linux'
        run: cargo build --locked --release
        env:
          RUSTFLAGS: ${{ matrix.flags }}
      - run: |
          tar -czf "cifar-${{ matrix.name }}.tar.gz" LICENSE -C target/release "${{ matrix.binary }}"
          gh release upload "$GITHUB_REF_NAME" "cifar-${{ matrix.name }}.tar.gz"
        env:
          GH_TOKEN: ${{ github.token }}

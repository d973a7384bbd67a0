name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # Debian packages Chromium, and the tests of several workers create a network namespace.
    container:
      image: python:3.14
      options: --cap-add=SYS_ADMIN --cap-add=NET_ADMIN --security-opt=apparmor=unconfined
    steps:
      - uses: actions/checkout@v6
      - run: .ci/run

"""Bundles: recorded builds that answer a request with any toolchain, or with none."""

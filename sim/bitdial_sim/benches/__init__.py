"""cocotb benches. Each is a module of tests that runs inside a simulator; `regression` starts them."""

BENCHES = {
    "array": "array",
    "output": "output",
    "rows": "rows",
    "dma": "core",
    "control": "core",
    "core": "core",
}
"""Maps each bench's module to the design that it runs on."""

CONFIG_VARIABLE = "BITDIAL_BENCH_CONFIG"
"""The environment variable that gives a bench its configuration, as JSON."""

COLD_ARGUMENT = "cold"
"""The plusarg that tells a bench that the design has no initial values."""

PERIOD_NS = 10

import os

# Must be set before gRPC is first imported, or it breaks the children that tests spawn.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
for name in [name for name in os.environ if name.startswith("APUFLEET_")]:
    del os.environ[name]

pytest_plugins = ["tests.support.databases", "tests.support.fleet", "tests.support.scripted_agent"]

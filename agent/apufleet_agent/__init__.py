"""The daemon on each host: telemetry, the job runner and the stream to the collector."""

import os

# gRPC reads this when first imported. With its fork handlers on, some spawned children crash.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

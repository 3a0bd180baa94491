"""The worker process: it takes commands from the agent until it is told to exit.

    agent                          worker
    greeting (code, settings)  ->
                               <-  started               its variables, and if it has no cache
    inventory                  ->
                               <-  inventory
    survey (a root, nodes)     ->
                               <-  survey                the inventory, and its access to the GPU
    step                       ->
                               <-  stage, then beats     for importing torch or opening a device
                               <-  case
    go, once that is on disk   ->
                               <-  draw                  before each seed, if the case has kept ones
    go                         ->
                               <-  beats, then result    and so on for each case
                               <-  done
    exit                       ->

What it tests is a target: see apufleet_checks.targets. Torch is first imported by a step.
"""

import faulthandler
import os
import resource
from pathlib import Path
from typing import Any

from apufleet_checks import kernel_cache, lifeline, priority, steps, targets
from apufleet_checks.channel import Channel


def main(greeting: dict[str, Any]) -> None:
    priority.be_first_to_die()
    lifeline.fork_watched(greeting["journal"])
    # In the child, before it has threads. The parent keeps its nice value, though it shares the
    # lowered session: it needs little CPU time to end the child.
    if greeting.get("background"):
        priority.lower()
    channel = Channel()
    # A core file would hold gigabytes of mapped GPU memory.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    # An engine can add variables to an image's, but cannot take any away.
    for name in greeting["unset"]:
        os.environ.pop(name, None)
    target = targets.load(greeting)
    received = target.variables()
    closed = bool(greeting["cache"]) and not kernel_cache.is_writable(greeting["cache"])
    channel.send("started", variables=received, cache_is_closed=closed)
    cache = greeting["cache"] and target.use_cache(Path(greeting["cache"]), greeting["cache_limit"])
    compiled = kernel_cache.CompiledCases(cache or None)
    while (command := channel.receive())["command"] != "exit":
        if command["command"] == "inventory":
            channel.send("inventory", **target.inventory()._asdict())
        elif command["command"] == "survey":
            channel.send("survey", **target.survey(command["root"], command["render_nodes"]))
        else:
            if "source" in command:
                # A site's check. The bootstrap imports whatever is in here.
                greeting["modules"][command["module"]] = command["source"]
            steps.run({**command, "variables": received}, channel, compiled, target)

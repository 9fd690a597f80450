"""What a step asks of an accelerator, counted on the tests' simulated one."""

import subprocess
import sys


def main() -> None:
    # The device must be registered before any backward, so it gets a process of its own.
    subprocess.run([sys.executable, "-m", __name__], check=True)


def count() -> None:
    from tests import simulated_device
    from tests.devices.traffic import FEATURES, count_step

    simulated_device.register()
    for kind, features in (("llama", FEATURES), ("mixtral", FEATURES[:2])):
        for layers in (4, 40):
            plain = count_step("plain", layers, kind)
            print(f"\nDevice: {kind}, {layers} layers (plain: {plain['launches']} launches)")
            print(f"  {'':<20}launches  added waits  added uploads")
            for feature in features[1:]:
                found = count_step(feature, layers, kind)
                waits, uploads = (found[key] - plain[key] for key in ("waits", "uploads"))
                ratio = found["launches"] / plain["launches"]
                print(f"  {feature:<20}{ratio:8.2f}{waits:13}{uploads:15}", flush=True)


if __name__ == "__main__":
    count()

"""The three wrappers on deployed networks, against each other and the best dense runtime."""

import os
import sys

# These packages report to their makers, or install more packages, unless told before their import.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    YOLO_OFFLINE="1",
    YOLO_AUTOINSTALL="0",
)
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

"""``Tensor.record_stream`` has no kernel for an added device. With one queue to a device, it has nothing to do."""

from torch_keel.frontend import dispatcher


def install() -> None:
    dispatcher.implement({"record_stream": lambda tensor, stream: None}, "PrivateUse1")

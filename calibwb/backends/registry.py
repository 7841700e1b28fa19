"""The backends, by the name that a profile's `compiler` gives."""

from calibwb.backends.base import Backend
from calibwb.backends.compilers.aries import AriesBackend
from calibwb.backends.compilers.hailo import HailoBackend
from calibwb.backends.compilers.litert import LiteRtBackend
from calibwb.backends.compilers.ort import OrtBackend
from calibwb.backends.compilers.qnn import LegacyQnnBackend, QnnBackend
from calibwb.backends.compilers.rknn import RknnBackend
from calibwb.backends.compilers.tensorrt import TensorRtBackend
from calibwb.backends.compilers.warboy import WarboyBackend
from calibwb.common.errors import make_unknown_name_error
from calibwb.profiles.schema import TargetProfile

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        AriesBackend(),
        HailoBackend(),
        LegacyQnnBackend(),
        LiteRtBackend(),
        OrtBackend(),
        QnnBackend(),
        RknnBackend(),
        TensorRtBackend(),
        WarboyBackend(),
    )
}


def get_backend(profile: TargetProfile) -> Backend:
    if profile.compiler not in BACKENDS:
        raise make_unknown_name_error("compiler", profile.compiler, BACKENDS)
    return BACKENDS[profile.compiler].specialize(profile)

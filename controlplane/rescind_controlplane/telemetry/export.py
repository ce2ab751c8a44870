"""Sets up OpenTelemetry from its standard variables. Its SDK is loaded if there is somewhere to export."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal

from opentelemetry import trace

from rescind_fence.errors import Invalid

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

Signal = Literal["traces", "metrics"]

# The entry point and the package for each protocol.
_PROTOCOLS = {
    "http/protobuf": ("otlp_proto_http", "opentelemetry-exporter-otlp-proto-http"),
    "grpc": ("otlp_proto_grpc", "opentelemetry-exporter-otlp-proto-grpc"),
}


@contextmanager
def traces(service: str) -> Iterator[None]:
    """A provider that the user's own code has set is left in place."""
    with ExitStack() as stack:
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider) and (
            otlp := _exporter("traces")
        ):
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            provider = TracerProvider(resource=_resource(service), shutdown_on_exit=False)
            provider.add_span_processor(BatchSpanProcessor(otlp))
            trace.set_tracer_provider(provider)
            stack.callback(provider.shutdown)
        yield


@contextmanager
def metrics(service: str, *, scraped: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if (otlp := _exporter("metrics")) or scraped:
            from opentelemetry.exporter.prometheus import PrometheusMetricReader
            from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
            from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

            from rescind_controlplane.telemetry.metrics import flush, start

            readers: list[MetricReader] = [PrometheusMetricReader()] if scraped else []
            readers += [PeriodicExportingMetricReader(otlp)] if otlp else []
            provider = MeterProvider(
                readers, _resource(service), AlwaysOffExemplarFilter(), shutdown_on_exit=False
            )
            stack.callback(provider.shutdown)
            stack.callback(flush)
            start(provider.get_meter("rescind"))
        yield


def _exporter(signal: Signal) -> Any:
    def setting(name: str) -> str:
        specific, general = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return (os.environ.get(specific) or os.environ.get(general, "")).strip()

    variable = f"OTEL_{signal.upper()}_EXPORTER"
    chosen = os.environ.get(variable, "").strip().lower() or ("otlp" if setting("ENDPOINT") else "none")
    if chosen == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if chosen != "otlp":
        raise Invalid(f"{variable} must be otlp or none, not {chosen!r}")
    if (protocol := setting("PROTOCOL") or "http/protobuf") not in _PROTOCOLS:
        raise Invalid(f"the OTLP protocol must be {' or '.join(_PROTOCOLS)}, not {protocol!r}")
    name, package = _PROTOCOLS[protocol]
    for entry in metadata.entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry.load()()
    raise Invalid(f"the OTLP protocol {protocol} needs `pip install {package}`")


def _resource(service: str) -> "Resource":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    ours = {"service.name": service, "service.version": metadata.version("rescind")}
    return Resource.create(ours).merge(OTELResourceDetector().detect())

"""Rules count in milliseconds on the store's clock; people are shown dates."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def to_date(milliseconds: int) -> datetime:
    return _EPOCH + milliseconds * _MILLISECOND


def from_date(date: datetime) -> int:
    return (date - _EPOCH) // _MILLISECOND


def from_seconds(seconds: float) -> int:
    return round(seconds * 1000)

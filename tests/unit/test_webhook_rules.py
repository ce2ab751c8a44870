"""Which addresses are refused, how a burst collapses, and what follows an attempt. Nothing here connects."""

import asyncio
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from rescind_controlplane.webhooks import guard, messages, notices, notifier, posting, slack
from rescind_controlplane.webhooks.messages import Message
from rescind_controlplane.webhooks.reading import GroupCounts
from rescind_fence import timestamps
from rescind_fence.errors import Invalid
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.webhooks import Delivery, WebhookEvent, origin
from rescind_fence.records.webhooks import Awaited, Endpoint, Health, Notice, Queue, Queued
from rescind_fence.rules import webhooks as rules
from rescind_fence.transactions.steps import Add, Increment, Put

NOW = 1_800_000_000_000
WELL = Health(False, 0, 0)
REPORTS = Queue("t", "wh", "reports")
NOT_PUBLIC = """
    0.0.0.0 0 127.0.0.1 127.1 0x7f.1 0177.0.0.1 2130706433 10.0.0.1 172.31.255.255 192.168.1.1 169.254.169.254
    100.64.0.1 100.100.100.200 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 168.63.129.16
    :: ::1 ::7f00:1 ::ffff:127.0.0.1 ::ffff:a9fe:a9fe ::ffff:0:a00:1 64:ff9b::10.0.0.1 64:ff9b:1::1
    2002:a00:1:: 2001::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1
"""
PUBLIC = "1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:1.1.1.1 64:ff9b::1.1.1.1"


def refused(hosts, allowed=(), tls=True):
    networks = guard.networks(allowed)
    return [host for host in hosts.split() if guard.objection(guard.literal(host), networks, tls=tls)]


def test_what_is_not_public_is_refused_however_it_is_written():
    assert refused(NOT_PUBLIC) == NOT_PUBLIC.split()
    assert (refused(PUBLIC), refused(PUBLIC, tls=False)) == ([], PUBLIC.split())
    assert guard.literal("hooks.example") is None


def test_the_operator_allows_just_the_networks_named():
    hosts = "10.1.0.1 ::ffff:10.1.0.1 fd00::1 10.2.0.1 64:ff9b::10.1.0.1 127.0.0.1"
    assert refused(hosts, ["10.1.0.0/16, fd00::/8"], tls=False) == hosts.split()[3:]
    assert guard.objection(ip_address("0.0.0.0"), guard.LOOPBACK, tls=True)
    with pytest.raises(Invalid, match="--webhook-allow"):
        guard.networks(["10.1.0.1/16"])
    with pytest.raises(Invalid, match="--public-url"):
        notifier.Options(public_url="https://a.example/|x")


@pytest.mark.parametrize(
    "start",
    [
        "",
        "ftp://h",
        "https://",
        "https://u:p@h",
        "https://h:0",
        "https://h:x",
        "https://[::1",
        "https://a..b",
        "https://h\\@i",
        "https://h/\r\n",
        "https://é",
        "https://[fe80::1%25eth0]",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(start):
    with pytest.raises(Invalid) as error:
        origin(f"{start}/s3cr3t")
    assert "s3cr3t" not in str(error.value)
    assert origin("HTTPS://Hooks.Example:8443?s3cr3t") == "https://hooks.example:8443"


def test_a_flood_is_counted_exactly_in_few_messages_and_an_approval_passes_through_it():
    bursts, sent = {}, []
    for second in range(105):
        now = NOW + 1000 * second
        flood = [Notice("operation.in_doubt", now, n, f"i{n}") for n in range(200 if second < 100 else 0)]
        approval = [Notice("approval.requested", now)] * (second == 50)
        bursts, sending = rules.collapse(bursts, flood + approval, now)
        assert set(approval) <= set(sending)
        sent += sending
    digests = [notice for notice in sent if notice.type == "digest"]
    singles = sum(notice.type == "operation.in_doubt" for notice in sent)
    assert (singles, len(digests), singles + sum(d.count for d in digests)) == (120, 2, 20_000)
    assert {len(digest.intents) for digest in digests} == {20}


async def test_each_sort_has_its_own_digest_which_links_to_where_they_can_be_seen():
    sorts = [
        Notice("receipt.settled", NOW, intent="a"),
        Notice("receipt.settled", NOW, intent="b", unfenced=True),
        Notice("receipt.settled", NOW, group="g"),
        Notice("receipt.settled", NOW, group=""),
        Notice("undo.failed", NOW, intent="c"),
        Notice("cleanup.failed", NOW, intent="d"),
    ]
    bursts, singles = rules.collapse({}, sorts * (rules.REPORTS_A_MINUTE + 1), NOW)
    assert singles == sorts * rules.REPORTS_A_MINUTE
    _, digests = rules.collapse(bursts, [], NOW + 3000)
    told = [await messages.write(SimpleNamespace(tenant="t"), digest, "c", None) for digest in digests]
    assert [(message.title, message.url) for message in told] == [
        ("Stops that settled: 1 more", "c/#/"),
        ("Stops that did not fence all of their work: 1 more", "c/#/intents/b"),
        ("Stops of groups that settled: 1 more", "c/#/groups/g"),
        ("Stops of the whole tenant that settled: 1 more", "c/#/tenant"),
        ("Undos that failed: 1 more", "c/#/"),
        ("Clean-ups that failed: 1 more", "c/#/intents/d"),
    ]


async def test_a_stop_of_many_pages_is_told_once_only_a_person_is_left_and_when_it_is_given_up():
    at = timestamps.to_date(NOW)
    cause = Revocation(StopKind.CANCELLED, 0, 0, "", "ana", "user", "", at, "", group="g", generation=1)
    # How many operations of each page are being checked, and how many wait for a person.
    pages, now = [(0, 1), (1, 0), (0, 0)], NOW

    class Reader:
        store = SimpleNamespace(now=lambda: now)

        async def stops(self, group, generation):
            return cause, cause

        async def __call__(self, request):
            checked, person = pages[number := int(request.cursor or 0)]
            cursor = str(number + 1) if pages[number + 1 :] else None
            counts = {"unsettled": checked + person, "failed": 0, "needs_person": person}
            return SimpleNamespace(cause=cause, cursor=cursor, **counts)

    async def follow(stop):
        told = []
        while stop and (found := await notices.look_again(Reader(), stop)).awaited != [stop]:
            told += [(notice.type, notice.last) for notice in found.notices]
            stop = next(iter(found.awaited), None)
        return told, stop

    told, stop = await follow(Awaited("", 1, NOW, "g"))
    assert told == []
    pages[1] = 0, 0
    told, stop = await follow(stop)
    assert (told, await follow(stop)) == ([("receipt.waiting", False)], ([], stop))
    now += 30 * 86400_000
    assert await follow(stop) == ([("receipt.waiting", True)], None)
    pages[0] = 0, 0
    assert await follow(stop) == ([("receipt.settled", False)], None)


async def test_webhooks_share_a_groups_count_until_it_is_old_for_its_cost():
    clock = [NOW]

    async def count():
        await asyncio.sleep(0)
        clock[0] += 1000
        return "receipt"

    counts = GroupCounts(lambda: clock[0])
    assert await asyncio.gather(*(counts.of("stop", count) for _ in range(3))) == [("receipt", NOW)] * 3
    clock[0] = NOW + 20_000
    assert await counts.of("stop", count) == ("receipt", NOW + 20_000)


def scheduled(txn):
    return [write.score - NOW for write in txn.writes if type(write) is Add]


def counted(txn):
    return {write.field: write.by for write in txn.writes if type(write) is Increment}


def test_a_full_queue_drops_visibly_and_leaves_room_for_all_that_is_graver():
    endpoint = Endpoint("wh", "", "https://h", "json", (), 0, "ana", "")
    to = rules.Recipient(endpoint, WELL, {REPORTS: rules.QUEUE_LENGTH - 1})
    graver = [Notice(type, NOW) for type in WebhookEvent if type != "receipt.settled"]
    graver += [Notice("receipt.settled", NOW, group=""), Notice("receipt.settled", NOW, unfenced=True)]
    txn = rules.enqueue("t", to, [*(Notice("receipt.settled", NOW, n) for n in range(3)), *graver], NOW)
    assert (len(scheduled(txn)), counted(txn)) == (1 + len(graver), {"dropped": 2, "untold": 2})


@pytest.mark.parametrize(("status", "untold"), [(400, 0), (500, 0), (None, 7), (503, 7), (410, 7)])
def test_a_missed_that_is_refused_makes_no_other_and_one_that_never_arrived_keeps_its_count(status, untold):
    queued = Queued(Notice("missed", 0, count=7), 300, NOW - rules.GIVE_UP_AFTER)
    sent = Delivery("msg", "missed", timestamps.to_date(NOW), status, "it failed")
    assert counted(rules.conclude(REPORTS, queued, WELL, sent, 0, 1))["untold"] == untold


def test_retries_back_off_obey_retry_after_and_end():
    def failed(failures, failing_for=0, hold=0):
        queued = Queued(Notice("receipt.settled", 0), failures, NOW - failing_for)
        sent = Delivery("msg", "receipt.settled", timestamps.to_date(NOW), 429, "it answered 429")
        return rules.conclude(REPORTS, queued, WELL, sent, hold, 1)

    assert [scheduled(failed(n))[0] for n in (0, 1, 2, 500)] == [2000, 4000, 8000, 900_000]
    held = failed(0, hold=30_000)
    assert scheduled(held) == [30_000]
    assert [w.value for w in held.writes if type(w) is Put and w.field == "not_before"] == [str(NOW + 30_000)]
    last = failed(300, rules.GIVE_UP_AFTER)
    assert (scheduled(last), counted(last)["dropped"]) == ([], 1)
    headers = ["7", "Thu, 01 Jan 1970 00:01:00 GMT", "9" * 400, "-1", "soon", "²", ""]
    assert [posting.retry_after(header, 20) for header in headers] == [7, 40, 3600, 0, 0, 0, 0]


@pytest.mark.parametrize("text", ["<" * 1000, "x" + "&" * 1000, "😀" * 2000])
def test_slacks_limit_holds_after_escaping(text):
    body = slack.body(Message(Notice("test", 0), "A title", [text, "", " "], "https://h/" + "a" * 3000, {}))
    _, cut = (block["text"]["text"] for block in body["blocks"])
    assert 2990 < len(cut.encode("utf-16-le")) / 2 <= 3000
    assert cut[-2:] in (";…", "😀…")

-- Runs a round of reads and guarded transactions, partition by partition. It holds no business rule and
-- never looks inside a record; steps.py describes each step. script.py supplies the shebang line.
--
-- KEYS     every key that the round names. In a Cluster, a round has one partition, and so one slot.
-- ARGV[1]  msgpack [watched, essential, confirming, identity, replication id, batches]
--          A batch is [continuity key, log key, seen, [[deadline, reads, guards, logged, when, pointers], ...]]
-- ARGV[2:] for each command in turn, its writes as msgpack, or nothing
-- returns  msgpack [now, [[position, [[verdict, values], ...]], ...]], and then the log entries that were read
--
-- Lua hashes every byte of each string that it makes, so the writes are never packed or unpacked twice.

local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local step, returned = {}, {''}

-- Redis 7.2.0 to 7.2.4 would hand a round number to a command as 1e+8.
local format = string.format
local function int(number) return number == 0 and '0' or format('%d', number) end

-- Reads

function step.get(key, field)
  if field then return call('HGET', key, field) end
  return call('GET', key)
end

function step.geteach(_, tables, field, bytes)
  local found = {}
  for i = 1, #tables do
    local value = call('HGET', tables[i], field)
    bytes = bytes - (value and #value or 0)
    if bytes < 0 then break end
    found[i] = value
  end
  return found
end

function step.values(key, fields) return call('HMGET', key, unpack(fields)) end
function step.lifetime(key) return call('PTTL', key) end
function step.length(key) return call('LLEN', key) end
function step.fields(key) return call('HLEN', key) end
function step.score(key, member) return call('ZSCORE', key, member) end
function step.count(key, span) return call('ZLEXCOUNT', key, span[1], span[2]) end
function step.slice(key, start, limit) return call('LRANGE', key, int(start), int(start + limit - 1)) end
function step.entries(key, limit, start) return call('XRANGE', key, start or '-', '+', 'COUNT', int(limit)) end
function step.unexpired(key, limit) return call('ZREVRANGEBYSCORE', key, '+inf', now, 'LIMIT', '0', int(limit)) end
function step.countunexpired(key) return call('ZCOUNT', key, now, '+inf') end

function step.members(key, spans, limit)
  local found = {}
  for _, span in ipairs(spans) do
    if #found >= limit then break end
    for _, member in ipairs(call('ZRANGEBYLEX', key, span[1], span[2], 'LIMIT', '0', int(limit - #found))) do
      found[#found + 1] = member
    end
  end
  return found
end

function step.join(key, spans, limit, records, prefix)
  local found = step.members(key, spans, limit)
  for i, member in ipairs(found) do
    found[i] = {member, call('HGET', records, prefix .. string.match(member, '^.*%z(.*)$'))}
  end
  return found
end

-- Calls back with the floor and the lowest score of each rank that has any member.
local function each_rank(key, band, visit)
  local floor = 0
  while true do
    local first = call('ZRANGEBYSCORE', key, floor, '+inf', 'WITHSCORES', 'LIMIT', '0', '1')
    if #first == 0 then return end
    floor = math.floor(first[2] / band) * band
    visit(floor, tonumber(first[2]))
    floor = floor + band
  end
end

function step.due(key, band, limit, newest_first)
  local found = {}
  each_rank(key, band, function(floor)
    local command, from, to = 'ZRANGEBYSCORE', floor, floor + now
    if newest_first then command, from, to = 'ZREVRANGEBYSCORE', to, from end
    local due = call(command, key, from, to, 'WITHSCORES', 'LIMIT', '0', int(limit))
    for i = 1, #due, 2 do found[#found + 1] = {due[i], tonumber(due[i + 1])} end
  end)
  return found
end

function step.overdue(key, band)
  local count, earliest = 0, now
  each_rank(key, band, function(floor, lowest)
    count = count + call('ZCOUNT', key, floor, floor + now)
    earliest = math.min(earliest, lowest - floor)
  end)
  return {count, now - earliest}
end

function step.queued(key)
  local first = step.entries(key, 1)[1]
  return {call('XLEN', key), first and now - string.match(first[1], '^%d+') or 0}
end

-- How many entries a stream has ever had, and the id of the last. Nothing if that cannot be told.
function step.added(key)
  local info, found = redis.pcall('XINFO', 'STREAM', key), {}
  for i = 1, #info, 2 do found[info[i]] = info[i + 1] end
  return {found['entries-added'], found['last-generated-id']}
end

function step.ranked(key, start, limit) return call('ZRANGE', key, int(start), int(start + limit - 1)) end

function step.logged(key, after, limit, bytes)
  local found = {}
  for i, entry in ipairs(call('XRANGE', key, format('(0-%d', after), '+', 'COUNT', int(limit))) do
    found[i] = {tonumber(string.sub(entry[1], 3)), #returned}
    returned[#returned + 1] = entry[2][2]
    bytes = bytes - #entry[2][2]
    if bytes < 0 then break end
  end
  return found
end

-- A feed is a list. Once it has been trimmed, its first item is the number of items that came before that one.
local function feed_start(key) return tonumber(call('LINDEX', key, '0')) or 0 end

function step.pointers(key, from, limit)
  local start = feed_start(key)
  return {start, start + call('LLEN', key), step.slice(key, math.max(from - start, 0), limit)}
end

function step.stamped(key) return {call('GET', key), redis.pcall('OBJECT', 'ENCODING', key) == 'raw'} end

-- Guards

function step.equals(key, field, value) return step.get(key, field) == (value or false) end
function step.atmost(key, field, value) return tonumber(call('HGET', key, field) or 0) <= value end
function step.scored(key, member, score) return tonumber(call('ZSCORE', key, member) or -1) == score end
function step.sized(key, length) return call('LLEN', key) == length end
function step.before(key, field) return now < tonumber(call('HGET', key, field) or now + 1) end

function step.within(key, field, more, bound)
  local most = call('HGET', key, bound)
  return not most or step.atmost(key, field, most - more)
end

function step.empty(key, span, excepted)
  if #excepted == 0 then return call('ZLEXCOUNT', key, span[1], span[2]) == 0 end
  local allowed = {}
  for _, member in ipairs(excepted) do allowed[member] = true end
  for _, member in ipairs(step.members(key, {span}, #excepted + 1)) do
    if not allowed[member] then return false end
  end
  return true
end

-- Writes

function step.put(key, field, value) return call('HSET', key, field, value) end
function step.increment(key, field, by) return call('HINCRBY', key, field, int(by)) end
function step.drop(key, field) return call('HDEL', key, field) end
function step.keep(key, value, lifetime) return call('SET', key, value, 'PX', int(lifetime)) end
function step.add(key, member, score) return call('ZADD', key, int(score), member) end
-- `BringForward` and `MakeDue` in steps.py. The journal stores these tags, so they keep their names.
function step.hasten(key, member, score) return call('ZADD', key, 'XX', 'LT', int(score), member) end
function step.stir(key, member, floor) return step.hasten(key, member, floor + now) end
function step.lower(key, member, score) return call('ZADD', key, 'LT', int(score), member) end
function step.remove(key, member) return call('ZREM', key, member) end
function step.clear(key, span) return call('ZREMRANGEBYLEX', key, span[1], span[2]) end
function step.prune(key) return call('ZREMRANGEBYSCORE', key, 0, now - 1) end
function step.acknowledge(key, entry) return call('XDEL', key, entry) end

function step.trim(key, through) return call('XTRIM', key, 'MINID', format('0-%d', through + 1)) end
function step.stamp(key) return call('SETRANGE', key, '0', int(now)) end
function step.delete(key) return call('UNLINK', key) end
function step.move(key, name) return call('EXISTS', key) == 1 and call('RENAME', key, name) end

function step.retime(key, member, queue, band, offset, no_sooner)
  local earliest = band
  each_rank(queue, band, function(floor, lowest) earliest = math.min(earliest, lowest - floor) end)
  if earliest == band then return step.remove(key, member) end
  return step.add(key, member, offset + math.max(earliest, no_sooner))
end

-- If nothing relays the outbox, its oldest events are dropped. Each is in a history too, so none is lost.
local OUTBOX_LENGTH, TOPICS_LENGTH = '10000', '500'

function step.announce(key, topic, record, position)
  -- The latest topics stay, for heartbeats, which notice if one is missing.
  redis.pcall('XADD', key .. '-topics', 'MAXLEN', '~', TOPICS_LENGTH, '0-*', 'topic', topic)
  return call('XADD', key, 'MAXLEN', '~', OUTBOX_LENGTH, '*',
    'topic', topic, 'position', int(position or 0), 'record', record)
end

function step.append(key, record, outbox, topic, state)
  local position = call('RPUSH', key, record)
  if not outbox then return position end
  local sequence = position + (call('HGET', state, 'skipped') or 0)
  step.announce(outbox, topic, record, sequence)
  return position, sequence
end

local SPAN, FEED_LENGTH, FEED_SLACK = 2 ^ 32, 50000, 1000

local function add_to_feed(key, origin, number, position, text)
  local pointer = format('%d %d %d %d ', math.floor(origin / SPAN), origin % SPAN, number, position) .. text
  if call('RPUSH', key, pointer) > FEED_LENGTH + FEED_SLACK then
    local start = feed_start(key) + FEED_SLACK
    call('LTRIM', key, int(FEED_SLACK), '-1')
    call('LSET', key, '0', int(start))
  end
end

local function run(s) return step[s[1]](s[2], s[3], s[4], s[5], s[6], s[7]) end

local function failure(fault) return {'failed', {type(fault) == 'table' and fault.err or tostring(fault)}} end

-- Noticing a failover or a rollback. It is done here, so nothing comes between the check and a transaction.

local LOG_LENGTH = '50000'
local watched, essential, confirming, identity, primary, batches = unpack(cmsgpack.unpack(ARGV[1]))

function step.primary() return {primary, identity} end

-- Whether the caller has seen a transaction that this partition does not have.
local function behind(continuity, position, seen)
  local generation = math.floor(seen / SPAN)
  if generation >= math.floor(position / SPAN) then return seen > position end
  return seen > tonumber(call('HGET', continuity, 'accounted:' .. generation) or seen)
end

-- `witness` is the highest position that a caller has seen and this Redis lacks.
local function open(continuity, log, seen)
  local known, node, position, closed, left_at =
    unpack(call('HMGET', continuity, 'primary', 'verified_on', 'position', 'closed', 'left_at'))
  -- Either the replication id or the identity is enough to show that it is the same primary.
  if known and (known == primary) ~= (node == identity) then
    call('HSET', continuity, 'primary', primary, 'verified_on', identity)
    known = primary
  end
  position = tonumber(position or 0)
  -- Something other than this script's transactions has moved the position: a restore, or an older release.
  if position ~= tonumber(left_at or 0) then
    call('HSET', continuity, 'era', int(position), 'left_at', int(position))
  end
  if watched and behind(continuity, position, seen) and (known or step.atmost(continuity, 'witness', seen - 1)) then
    if step.atmost(continuity, 'witness', seen) then call('HSET', continuity, 'witness', int(seen)) end
    call('HDEL', continuity, 'primary')
    known = false
  end
  -- WAIT counts its own connection's writes, so even a call that only reads must make one.
  if confirming then call('HSET', continuity, 'confirmed', int(now)) end
  local verified = not watched or known == primary
  return {continuity = continuity, log = log, position = position, verified = verified, closed = closed}
end

local function transact(partition, packed, deadline, reads, guards, logged, when, pointers)
  if deadline > 0 and now > deadline then return {'expired', {}} end
  if when == 'verified' and not partition.verified then return {'unverified', {}} end
  if when == 'unverified' and partition.verified then return {'refused', {}} end
  if watched and partition.closed and not essential then return {'closed', {}} end
  -- Scripts cannot roll back, so everything is checked before the first write.
  for i = 1, #guards do
    if not run(guards[i]) then return {'refused', {}} end
  end
  local values = {}
  for i = 1, #reads do values[i] = run(reads[i]) end
  if packed == '' then return {'applied', values} end
  local writes = cmsgpack.unpack(packed)
  if logged and watched then
    partition.position = call('HINCRBY', partition.continuity, 'position', '1')
    local id = format('0-%d', partition.position)
    call('XADD', partition.log, 'MAXLEN', '~', LOG_LENGTH, id, '', packed)
  end
  for i = 1, #writes do
    local position, sequence = run(writes[i])
    if sequence then values[#values + 1] = sequence end
    local pointer = pointers and pointers[i]
    -- A damaged feed must not leave a transaction half made. Its readers are told of the damage.
    if pointer then
      pcall(add_to_feed, pointer[1], pointer[3] or partition.position, pointer[4] or i, position, pointer[2])
    end
  end
  return {'applied', values}
end

-- One damaged key must not fail the unrelated transactions that share this call.
local answers, argument = {}, 1
for b, batch in ipairs(batches) do
  local opened, partition = pcall(open, batch[1], batch[2], batch[3])
  local results, found_at = {}, opened and partition.position
  for i, command in ipairs(batch[4]) do
    local ok, result = opened, partition
    argument = argument + 1
    if opened then ok, result = pcall(transact, partition, ARGV[argument], unpack(command, 1, 6)) end
    results[i] = ok and result or failure(result)
  end
  if opened and partition.position ~= found_at then
    call('HSET', partition.continuity, 'left_at', int(partition.position))
  end
  answers[b] = {opened and partition.verified and partition.position or 0, results}
end
returned[1] = cmsgpack.pack({now, answers})
return returned

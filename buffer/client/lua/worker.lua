-- What a worker may do. Every operation is safe to repeat, and to run late.

local SHARE_MS = 2000 -- how long a share of new slots is kept for its worker
local EVAL_SHARE_MS = 200
local REFUSED_MS = 200 -- until a worker that could not take the next prompt asks again
local MOST_REJECTIONS = 15 -- more than it takes a broken engine to stop its worker

-- Renew all of a worker's leases, and tell it how the run stands.
function ops.beat(a)
  expire_workers()
  local worker = key('worker', a.worker)
  redis.call('ZADD', key('workers'), now + lease_ms, a.worker)
  redis.call('HSET', worker, 'report', a.report, 'seen', now)
  if redis.call('HGET', worker, 'engine_id') ~= a.engine_id then leave_engine(a.worker) end
  if a.engine_id ~= '' then
    redis.call('HSET', worker, 'engine_id', a.engine_id)
    redis.call('ZADD', key('engines'), 0, a.engine_id)
    redis.call('ZADD', key('engine', a.engine_id), 0, a.worker)
  end
  -- 'newest' pins the version in the same instant as reading it, so clean-up cannot come between.
  local loading = a.loading == 'newest' and run.path or a.loading
  if loading == '' then redis.call('HDEL', worker, 'loading') else redis.call('HSET', worker, 'loading', loading) end
  return {
    format = tonumber(run.format), run_id = run.id, spec = run.spec, finished = run.finished,
    weights = run.weights and cjson.decode(run.weights), last_flush = tonumber(run.last_flush),
    trainer_live = tonumber(run.trainer_deadline or 0) > now and run.restored == run.term,
    lease_s = lease_ms / 1000, timeout_s = tonumber(run.timeout_s),
    leases = list(redis.call('HVALS', key('leases', a.worker))), cursors = cursors('events', 'prompts', 'evals'),
  }
end

-- An even part of `slots` for `member` of a set. The remainder goes round with `turn`.
local function portion(slots, set, member, turn)
  local rank, size = redis.call('ZRANK', set, member), redis.call('ZCARD', set)
  if not rank then return 0, 1 end
  return math.floor(slots / size) + ((rank + turn) % size < slots % size and 1 or 0), size
end

-- How many of the `free` slots a worker may take now, and in how many ms the rest are anyone's.
local function fair_share(worker, engine, version, free)
  local shares = key('shares')
  if version > tonumber(redis.call('HGET', shares, 'version') or -1) then
    redis.call('DEL', shares)
    redis.call('HSET', shares, 'version', version, 'claimed', 0, 'until', now + SHARE_MS)
  end
  local round = redis.call('HMGET', shares, 'version', 'claimed', 'until', 'by:' .. worker)
  if now >= tonumber(round[3]) then return free, nil end
  local of_engine, engines = portion(round[2] + free, key('engines'), engine, round[1])
  local of_worker = portion(of_engine, key('engine', engine), worker, math.floor(round[1] / engines))
  return math.max(0, math.min(free, of_worker - (round[4] or 0))), round[3] - now
end

-- Whether a worker may add `ticket` to its leases. Prompts that are suspected of killing workers (see note_loss) run
-- only with each other, and in small numbers.
local function may_join(ticket, worker)
  if not (ticket.company or worker.company) then return true end
  local held = redis.call('HLEN', key('leases', worker.name))
  local most = math.min(ticket.company or 0, worker.company or 0)
  if held > 0 and held >= most then return false end
  worker.company = held > 0 and most or ticket.company
  if worker.company then
    redis.call('HSET', key('worker', worker.name), 'company', worker.company)
  else
    redis.call('HDEL', key('worker', worker.name), 'company')
  end
  return true
end

-- Move up to `most` tickets from `queue` into `leases`. Returns how many.
local function lease_out(queue, most, a, leases, worker)
  local before = #leases
  while #leases < math.min(before + most, a.want) do
    local id, place = unpack(redis.call('ZPOPMIN', key(queue)))
    if not id then break end
    local ticket, lease = read_ticket(id), id .. '-' .. a.nonce
    if not may_join(ticket, worker) then
      redis.call('ZADD', key(queue), place, id)
      worker.refused = true
      break
    end
    if ticket.row then
      redis.call('HSET', key('ticket', id), 'lease', lease, 'worker', a.worker, 'start_version', a.version, 'claimed_at', now)
      redis.call('HSET', key('leases', a.worker), id, lease)
      if not ticket.evaluation then redis.call('ZADD', key('running'), cohort_score(a.version, ticket.requeued), id) end
      leases[#leases + 1] = {
        id = lease, lineage = a.lineage, start_version = a.version,
        attempt = (ticket.failed or 0) + (ticket.rejected or 0), interruptions = tonumber(ticket.interrupted or 0),
        prompt = {ticket = tonumber(id), prompt_id = ticket.prompt_id, epoch = tonumber(ticket.epoch), row = ticket.row},
      }
    end
  end
  return #leases - before
end

-- Admission: start groups only while trained + buffered + in flight < (v + S + 1) x B.
function ops.claim(a)
  expire_workers()
  local engine, company = unpack(redis.call('HMGET', key('worker', a.worker), 'engine_id', 'company'))
  local worker = {name = a.worker, company = company}
  if run.lineage and is_later({a.lineage, a.version}, newest_seen()) then -- Redis or the trainer has gone back in time
    redis.call('HSET', key('run'), 'engine_ahead', cjson.encode({a.lineage, a.version}))
  end
  if not engine or run.lineage ~= a.lineage or a.version > tonumber(run.version) then return {} end
  local leases, retry_ms = {}, nil

  local to_evaluate = redis.call('ZCARD', key('eval_pending'))
  if to_evaluate > 0 and a.version >= tonumber(run.eval_version) then
    local part = math.ceil(to_evaluate / redis.call('ZCARD', key('workers')))
    if lease_out('eval_pending', part, a, leases, worker) < to_evaluate then retry_ms = EVAL_SHARE_MS end
  end

  local limit = math.min(a.version + run.bound + 1, tonumber(run.steps)) * run.batch_size
  local admitted = run.taken * run.batch_size
    + redis.call('ZCARD', key('ready')) + redis.call('ZCARD', key('running'))
  local free = limit - admitted
  if free > 0 then
    local share, wait_ms = fair_share(a.worker, engine, a.version, free)
    local claimed = lease_out('pending', share, a, leases, worker)
    redis.call('HINCRBY', key('shares'), 'claimed', claimed)
    redis.call('HINCRBY', key('shares'), 'by:' .. a.worker, claimed)
    retry_ms = retry_ms or share < free and wait_ms or nil
  end
  if worker.refused then retry_ms = REFUSED_MS end
  return {leases = list(leases), retry_s = retry_ms and retry_ms / 1000}
end

function ops.score(a)
  expire_workers()
  local ticket = read_ticket(a.ticket)
  if ticket.lease == a.lease then score(ticket, a.score) end
  return ticket.lease == a.lease
end

-- The tokens were written just before, with a time to live in case this never runs.
local function commit(a)
  local ticket, tokens = read_ticket(a.ticket), key('tokens', a.lease)
  if ticket.lease ~= a.lease then
    redis.call('DEL', tokens)
    return false
  end
  if ticket.end_version then return true end
  if run.lineage ~= a.lineage or redis.call('PERSIST', tokens) == 0 then
    vacate(ticket)
    enqueue(ticket, 'returned')
    return false
  end
  -- The lineage that first produced the group's newest weights decides its fate in a rollback.
  local origin = a.end_version > tonumber(run.fork_version) and run.lineage or run.fork_origin
  redis.call('HSET', key('ticket', ticket.id), 'end_version', a.end_version, 'origin', origin)
  redis.call('HDEL', key('leases', ticket.worker), ticket.id)
  redis.call('ZREM', key('running'), ticket.id)
  redis.call('ZADD', key('ready'), cohort_score(ticket.start_version, ticket.requeued), ticket.id)
  if a.flat then redis.call('SADD', key('flat'), ticket.id) end
  append('groups', 'prompt_id', ticket.prompt_id, 'epoch', ticket.epoch, 'key', tokens,
    'seconds', string.format('%.3f', (now - ticket.claimed_at) / 1000), unpack(a.fields))
  return true
end

function ops.commit(a)
  expire_workers()
  local accepted = {}
  for i, group in ipairs(a.groups) do accepted[i] = commit(group) end
  return accepted
end

-- End a lease without a group. Only the kind 'failed' is the prompt's fault and uses a retry.
function ops.give_back(a)
  local id = string.match(a.lease, '^%-?%d+')
  local ticket = read_ticket(id)
  if ticket.lease ~= a.lease or ticket.end_version then return {} end
  vacate(ticket)
  count(a.kind == 'interrupted' and 'returned' or a.kind)
  if a.error ~= '' then
    append('errors', 'worker', ticket.worker, 'kind', a.kind, 'prompt_id', ticket.prompt_id, 'error', a.error)
  end
  local limit = ({failed = tonumber(run.retries), rejected = MOST_REJECTIONS, interrupted = MOST_REJECTIONS})[a.kind]
  if limit and redis.call('HINCRBY', key('ticket', id), a.kind, 1) > limit then
    skip(ticket, 'error', a.error)
  else
    enqueue(ticket, a.kind)
  end
  return {}
end

function ops.leave(a)
  count('returned', #dismiss(a.worker, 'returned', a.suspect and a.error))
  if a.error ~= '' then append('errors', 'worker', a.worker, 'kind', 'stopped', 'prompt_id', '', 'error', a.error) end
  return {}
end

return cjson.encode(ops[ARGV[2]](cjson.decode(ARGV[3])))

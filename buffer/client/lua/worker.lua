-- What a worker may do. Every operation is safe to repeat, and to run late.

-- A worker that has its weights gets this long to claim its share of new slots. After that, others may take them.
local SHARE_MS = 2000
-- A worker that has taken its part of the evaluation prompts asks for more after this time.
local EVAL_SHARE_MS = 200
-- A worker that `may_join` has refused asks again after this time.
local REFUSED_MS = 200
-- A prompt is given up after this many rejections. A worker with a broken engine stops after fewer, so such an
-- engine cannot cost a prompt.
local MOST_REJECTIONS = 15

-- Note the path of the weights that a worker is loading, or '' for none, and when its last load ended.
local function set_loading(worker, path)
  if path ~= '' then
    redis.call('HSET', key('worker', worker), 'loading', path)
  elseif redis.call('HDEL', key('worker', worker), 'loading') == 1 then
    -- Pacing allows for the time that a sync takes. A worker's first load also starts its engine, so it does not count.
    local is_first = redis.call('HSET', key('worker', worker), 'loaded_at', now) == 1
    if run.published_at and not is_first then redis.call('HSET', key('run'), 'load_ms', now - run.published_at) end
  end
end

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
  -- With 'newest', the worker counts as loading the very weights that this call returns. The trainer therefore
  -- cannot delete them between the worker's reading their path and its saying that it needs them.
  set_loading(a.worker, a.loading == 'newest' and run.path or a.loading)
  return {
    format = tonumber(run.format), run_id = run.id, spec = run.spec, finished = run.finished,
    weights = run.weights and cjson.decode(run.weights), last_flush = tonumber(run.last_flush), sleep = run.sleep == '1',
    trainer_live = tonumber(run.trainer_deadline or 0) > now and run.restored == run.term,
    lease_s = lease_ms / 1000, timeout_s = tonumber(run.timeout_s),
    leases = list(redis.call('HVALS', key('leases', a.worker))), cursors = cursors('events', 'prompts', 'evals'),
  }
end

-- An even part of `slots` for `member` of a set, and the set's size. `turn` decides who gets the remainder: three
-- members share 8 slots as 3, 3, 2 on turn 0, and as 3, 2, 3 on turn 1.
local function portion(slots, set, member, turn)
  local rank, size = redis.call('ZRANK', set, member), redis.call('ZCARD', set)
  if not rank then return 0, 1 end
  return math.floor(slots / size) + ((rank + turn) % size < slots % size and 1 or 0), size
end

-- The slots that admission has open for an engine at `version`. Pacing may keep them below what the bound allows.
local function free_slots(version)
  local limit = math.min(version + run.bound + 1, tonumber(run.steps)) * run.batch_size
  if run.lead then limit = math.min(limit, (version + 1) * run.batch_size + run.lead) end
  local admitted = run.taken * run.batch_size + redis.call('ZCARD', key('ready')) + redis.call('ZCARD', key('running'))
  return math.max(0, limit - admitted)
end

-- Each new version opens new slots, and the first engine to load it could take them all. So slots are shared out
-- in rounds: evenly among the engines, and each engine's part evenly among its workers. A round begins with the first
-- claim at a new version, and is kept in the hash `shares`. For SHARE_MS a worker may take only its own share. After
-- that it may take any slot that is not kept for a worker which is still loading.
local function read_round()
  local version, claimed, carried, ends = unpack(redis.call('HMGET', key('shares'), 'version', 'claimed', 'carried', 'until'))
  if not version then return nil end
  local free = free_slots(version)
  return {version = tonumber(version), ends = tonumber(ends), free = free, slots = math.max(0, claimed + free - (carried or 0))}
end

-- What is left of a worker's share: its part of the round, and what it carried over from the round before.
local function unclaimed(round, worker, engine)
  local of_engine, engines = portion(round.slots, key('engines'), engine, round.version)
  local of_worker = portion(of_engine, key('engine', engine), worker, math.floor(round.version / engines))
  local carried, claimed = unpack(redis.call('HMGET', key('shares'), 'carried:' .. worker, 'by:' .. worker))
  return math.max(0, of_worker + (carried or 0) - (claimed or 0))
end

-- The slots that are kept for workers that are loading, or have only just loaded. Returns them by worker, and their sum.
local function kept_for_loaders(round)
  local kept, total = {}, 0
  for _, name in ipairs(redis.call('ZRANGE', key('workers'), 0, -1)) do
    local engine, loading, loaded_at = unpack(redis.call('HMGET', key('worker', name), 'engine_id', 'loading', 'loaded_at'))
    if engine and (loading or now < (loaded_at or 0) + SHARE_MS) then
      kept[name] = math.min(unclaimed(round, name, engine), round.free - total)
      total = total + kept[name]
    end
  end
  return kept, total
end

-- Remove dead workers from their engines, so that they get no share. `dismiss` normally does that, but it cannot if
-- Redis has lost the worker's keys.
local function remove_absent_members()
  for _, engine in ipairs(redis.call('ZRANGE', key('engines'), 0, -1)) do
    for _, name in ipairs(redis.call('ZRANGE', key('engine', engine), 0, -1)) do
      local present = redis.call('ZSCORE', key('workers'), name) and redis.call('HGET', key('worker', name), 'engine_id') == engine
      if not present then redis.call('ZREM', key('engine', engine), name) end
    end
    if redis.call('EXISTS', key('engine', engine)) == 0 then redis.call('ZREM', key('engines'), engine) end
  end
end

local function begin_round(version, previous)
  remove_absent_members()
  local kept, total = {}, 0
  if previous then kept, total = kept_for_loaders(previous) end
  redis.call('DEL', key('shares'))
  redis.call('HSET', key('shares'), 'version', version, 'claimed', 0, 'carried', total, 'until', now + SHARE_MS)
  for name, slots in pairs(kept) do redis.call('HSET', key('shares'), 'carried:' .. name, slots) end
  return read_round()
end

-- How many slots a worker may take now, and in how many ms it should ask for the rest.
local function fair_share(worker, engine, version)
  local round = read_round()
  if not round or version > round.version then round = begin_round(version, round) end
  local own = unclaimed(round, worker, engine)
  if now < round.ends then return own, round.ends - now end
  local kept, total = kept_for_loaders(round)
  return math.max(own, round.free - total + (kept[worker] or 0)), SHARE_MS / 4
end

-- Whether a worker may add `ticket` to its leases. Prompts that are suspected of killing workers (see note_loss) run
-- only with each other, and in small numbers. A suspect's `company` is the most leases that its worker may hold.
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
    -- If Redis has lost the row or an image, the ticket goes missing. The trainer notices that, and restores it.
    if ticket.row and keep_images(ticket.row_images) then
      local images = {}
      for name in each_image(ticket.row_images) do images[name] = '' end
      redis.call('HSET', key('ticket', id), 'lease', lease, 'worker', a.worker, 'start_version', a.version, 'claimed_at', now)
      redis.call('HSET', key('leases', a.worker), id, lease)
      if not ticket.evaluation then redis.call('ZADD', key('running'), cohort_score(a.version, ticket.requeued), id) end
      leases[#leases + 1] = {
        id = lease, lineage = a.lineage, start_version = a.version,
        attempt = (ticket.failed or 0) + (ticket.rejected or 0), interruptions = tonumber(ticket.interrupted or 0),
        prompt = {ticket = tonumber(id), prompt_id = ticket.prompt_id, epoch = tonumber(ticket.epoch), row = ticket.row,
          images = images},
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
  -- If an engine has later weights than Redis knows of, then Redis or the trainer has been rolled back.
  if run.lineage and is_later({a.lineage, a.version}, newest_seen()) then
    redis.call('HSET', key('run'), 'engine_ahead', cjson.encode({a.lineage, a.version}))
  end
  if not engine or run.lineage ~= a.lineage or a.version > tonumber(run.version) then return {} end
  set_loading(a.worker, a.loading)
  local leases, retry_ms = {}, nil

  local to_evaluate = redis.call('ZCARD', key('eval_pending'))
  if to_evaluate > 0 and a.version >= tonumber(run.eval_version) then
    local part = math.ceil(to_evaluate / redis.call('ZCARD', key('workers')))
    if lease_out('eval_pending', part, a, leases, worker) < to_evaluate then retry_ms = EVAL_SHARE_MS end
  end

  local free = free_slots(a.version)
  if free > 0 then
    local share, wait_ms = fair_share(a.worker, engine, a.version)
    local claimed = lease_out('pending', math.min(share, free), a, leases, worker)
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
  if ticket.lease == a.lease then score(ticket, a.score, a.summary) end
  return ticket.lease == a.lease
end

-- The worker has just written the group's tokens, set to expire in case it dies before this call.
local function commit(a)
  local ticket, tokens = read_ticket(a.ticket), key('tokens', a.lease)
  if ticket.lease ~= a.lease then
    redis.call('DEL', tokens)
    return false
  end
  -- The group is committed already, and this call is a retry.
  if ticket.end_version then return true end
  if run.lineage ~= a.lineage or not keep_images(a.images) or redis.call('PERSIST', tokens) == 0 then
    vacate(ticket)
    enqueue(ticket, 'returned')
    return false
  end
  -- `origin` is the lineage that made the group's newest version. After a rollback, `restore` keeps the group only
  -- if that version is in the trainer's history. If lineage b forked from a at version 4, a group that ends at
  -- version 4 has the origin a, and one that ends at version 5 has b.
  local origin = a.end_version > tonumber(run.fork_version) and run.lineage or run.fork_origin
  redis.call('HSET', key('ticket', ticket.id), 'end_version', a.end_version, 'origin', origin, 'group_images', a.images,
    'unscored', a.unscored)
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
  if ticket.lease ~= a.lease or ticket.end_version then
    -- If the worker still has the lease, Redis has lost its ticket. Removing the lease lets `leases_lost` find that.
    if redis.call('HGET', key('leases', a.worker), id) == a.lease then redis.call('HDEL', key('leases', a.worker), id) end
    return {}
  end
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

function ops.note_error(a)
  append('errors', 'worker', a.worker, 'kind', a.kind, 'prompt_id', a.prompt_id, 'error', a.error)
  return {}
end

function ops.leave(a)
  count('returned', #dismiss(a.worker, 'returned', a.suspect and a.error))
  if a.error ~= '' then append('errors', 'worker', a.worker, 'kind', 'stopped', 'prompt_id', '', 'error', a.error) end
  return {}
end

return cjson.encode(ops[ARGV[2]](cjson.decode(ARGV[3])))

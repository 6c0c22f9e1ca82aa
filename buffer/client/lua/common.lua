-- This file is put in front of each script. ARGV is the run's key prefix, an operation, and its arguments as JSON.
--
-- An open ticket is in exactly one of four places:
--   pending   waiting for a worker
--   running   leased to a worker
--   ready     played, and its group is in the buffer
--   skipped   given up, which the trainer has yet to hear of
-- Taking a batch moves its tickets from `ready` to `spent`. Admission counts the members of these sets, and keeps no
-- counter of its own that could go wrong.

local prefix = ARGV[1]
local ops = {}

local MOST_LOSSES_ALONE = 3

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function key(name, id)
  return id and prefix .. name .. ':' .. id or prefix .. name
end

local function fields_of(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function hash(name, id)
  return fields_of(redis.call('HGETALL', key(name, id)))
end

-- cjson would write an empty list as {}. So an empty list is left out, and the reader's default applies.
local function list(items)
  return #items > 0 and items or nil
end

local run = hash('run')
local lease_ms = tonumber(run.lease_ms or 10000)

local function append(stream, ...)
  return redis.call('XADD', key(stream), 'MAXLEN', '~', run.history or 1000, '*', ...)
end

-- The newest id in each stream. A blocking read from there misses nothing that follows this call.
local function cursors(...)
  local ids = {}
  for _, stream in ipairs({...}) do
    local last = redis.call('XREVRANGE', key(stream), '+', '-', 'COUNT', 1)[1]
    ids[key(stream)] = last and last[1] or '0-0'
  end
  return ids
end

local function count(what, amount)
  redis.call('HINCRBY', key('counts'), what, amount or 1)
end

-- The score of a ticket in `running` and `ready`. It sorts by start version, and puts requeued groups first within
-- a version. A group from version 3 has the score 6 if it was requeued, and 7 if not.
local function cohort_score(start_version, requeued)
  return 2 * start_version + (requeued and 0 or 1)
end

local function read_ticket(id)
  local ticket = hash('ticket', id)
  ticket.id, ticket.evaluation = id, tonumber(id) < 0
  return ticket
end

-- Each image is stored once, under its name, and the set `images` lists them. A ticket names those of its row in
-- `row_images`, and those of its group in `group_images`, with spaces between.
local function each_image(names)
  return string.gmatch(names or '', '%S+')
end

-- An image is written just before the call that needs it, set to expire. This keeps each until `free_images` finds that
-- no ticket names it. Returns whether all of them are there.
local function keep_images(names)
  for name in each_image(names) do
    if redis.call('EXISTS', key('image', name)) == 0 then return false end
    redis.call('PERSIST', key('image', name))
    redis.call('SADD', key('images'), name)
  end
  return true
end

-- Undo a claim or a commit: the lease is void, the tokens are freed and the slot is open again.
local function vacate(ticket)
  redis.call('ZREM', key('running'), ticket.id)
  redis.call('ZREM', key('ready'), ticket.id)
  redis.call('ZREM', key('spent'), ticket.id)
  redis.call('SREM', key('flat'), ticket.id)
  if ticket.lease then
    redis.call('HDEL', key('leases', ticket.worker), ticket.id)
    redis.call('DEL', key('tokens', ticket.lease))
    redis.call('HDEL', key('ticket', ticket.id), 'lease', 'worker', 'start_version', 'end_version', 'origin',
      'group_images', 'unscored')
  end
end

-- `pending` is ordered by ticket, so a returned prompt goes out before any new one.
local function enqueue(ticket, reason)
  -- Redis has evicted this ticket. The trainer will notice that one is missing, and restore it.
  if not ticket.prompt_id then return end
  if ticket.evaluation then
    redis.call('ZADD', key('eval_pending'), -ticket.id, ticket.id)
    append('evals', 'prompt_id', ticket.prompt_id, 'state', reason)
    return
  end
  redis.call('ZADD', key('pending'), ticket.id, ticket.id)
  append('prompts', 'prompt_id', ticket.prompt_id, 'epoch', ticket.epoch, 'ticket', ticket.id, 'reason', reason)
end

-- Hand the trainer an evaluation prompt's result. The stream, which people read, gets the summary if there is one.
local function score(ticket, result, summary)
  vacate(ticket)
  redis.call('DEL', key('ticket', ticket.id))
  redis.call('SREM', key('eval_open'), ticket.id)
  redis.call('RPUSH', key('eval_scores'), result)
  append('evals', 'prompt_id', ticket.prompt_id, 'state', 'scored', 'result', summary or result)
end

local function skip(ticket, reason, message)
  if ticket.evaluation then return score(ticket, cjson.encode({ticket = tonumber(ticket.id), error = message})) end
  redis.call('DEL', key('ticket', ticket.id))
  redis.call('HSET', key('skipped'), ticket.id, cjson.encode({reason, message}))
end

local function leave_engine(worker)
  local engine = redis.call('HGET', key('worker', worker), 'engine_id')
  if not engine then return end
  redis.call('HDEL', key('worker', worker), 'engine_id')
  redis.call('ZREM', key('engine', engine), worker)
  if redis.call('EXISTS', key('engine', engine)) == 0 then redis.call('ZREM', key('engines'), engine) end
end

-- Note that a worker failed while it played `ticket`, as one of `company` prompts. Returns whether to give it up.
--
-- One of those prompts may have killed the worker. To find out which, a prompt that has lost two workers is played
-- in ever smaller company: if it was one of 256, it is next one of 32, then of 4, and then alone. A prompt that has
-- lost MOST_LOSSES_ALONE workers while alone must be the cause.
local function note_loss(ticket, company)
  local name = key('ticket', ticket.id)
  if redis.call('HINCRBY', name, 'lost', 1) < 2 then return false end
  redis.call('HSET', name, 'company', math.max(1, math.floor(company / 8)))
  return company == 1 and redis.call('HINCRBY', name, 'lost_alone', 1) >= MOST_LOSSES_ALONE
end

-- Forget a worker and issue its prompts again. Returns their ids. `loss` says how it failed, if it did.
local function dismiss(worker, reason, loss)
  local held, company = {}, redis.call('HLEN', key('leases', worker))
  for id, lease in pairs(hash('leases', worker)) do
    local ticket = read_ticket(id)
    if ticket.lease == lease then
      vacate(ticket)
      if loss and note_loss(ticket, company) then
        skip(ticket, 'error', 'Its worker failed ' .. MOST_LOSSES_ALONE .. ' times while playing only this prompt: ' .. loss)
      else
        enqueue(ticket, reason)
      end
      held[#held + 1] = ticket.prompt_id
    end
  end
  leave_engine(worker)
  redis.call('DEL', key('worker', worker), key('leases', worker))
  redis.call('ZREM', key('workers'), worker)
  return held
end

local function expire_workers()
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', key('workers'), '-inf', now)) do
    local held = dismiss(worker, 'expired', 'it died or froze, and its heartbeat stopped')
    count('expired', #held)
    append('errors', 'worker', worker, 'kind', 'expired', 'prompt_id', table.concat(held, ' ', 1, math.min(#held, 8)),
      'error', 'its heartbeat stopped; ' .. #held .. ' prompts are issued again')
  end
end

-- Whether `one` is later than `other`. Each is {lineage, version}, and lineage ids sort by age.
local function is_later(one, other)
  return one[1] > other[1] or one[1] == other[1] and one[2] > other[2]
end

-- The newest weights that Redis knows of, as {lineage, version}: those announced, or any later that an engine has.
local function newest_seen()
  local announced = run.lineage and {run.lineage, tonumber(run.version)}
  local on_engine = run.engine_ahead and cjson.decode(run.engine_ahead)
  return on_engine and announced and is_later(on_engine, announced) and on_engine or announced
end

local function workers()
  local found = {}
  for _, name in ipairs(redis.call('ZRANGE', key('workers'), 0, -1)) do
    local worker = hash('worker', name)
    if worker.report then
      local report = cjson.decode(worker.report)
      report.task_warnings = list(report.task_warnings or {})
      found[#found + 1] = {
        report = report, loading = worker.loading,
        silent_ms = now - worker.seen, running = redis.call('HLEN', key('leases', name)),
      }
    end
  end
  return list(found)
end

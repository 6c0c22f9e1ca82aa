-- One consistent look at a run. It writes nothing.

local RECENT_GROUPS, RECENT_STEPS, RECENT_ERRORS, OLDEST_RUNNING = 200, 5, 5, 200

local function newest(stream, most)
  local entries = redis.call('XREVRANGE', key(stream), '+', '-', 'COUNT', most)
  for i, entry in ipairs(entries) do
    entries[i] = fields_of(entry[2])
    entries[i].age_s = (now - string.match(entry[1], '^%d+')) / 1000
  end
  return list(entries)
end

local running = {}
for _, id in ipairs(redis.call('ZRANGE', key('running'), 0, OLDEST_RUNNING - 1)) do
  local ticket = redis.call('HMGET', key('ticket', id), 'prompt_id', 'worker', 'start_version', 'claimed_at')
  if ticket[4] then
    running[#running + 1] = {
      prompt_id = ticket[1], worker = ticket[2], start_version = ticket[3], seconds = (now - ticket[4]) / 1000,
    }
  end
end

local trainer_live = tonumber(run.trainer_deadline or 0) > now
local loading = trainer_live and run.restored ~= run.term
local sample = redis.call('GET', key('sample'))
return cjson.encode({
  format = run.format, id = run.id, taken = run.taken, steps = run.steps, version = run.version, lineage = run.lineage,
  batch_size = run.batch_size, bound = run.bound, lead = run.lead, lease_s = lease_ms / 1000,
  finished = run.finished ~= nil and not loading, trainer_live = trainer_live, loading = loading,
  opened_after = run.opened_after,
  waiting_s = run.id and run.taken == run.version and (now - run.published_at) / 1000 or nil,
  pending = redis.call('ZCARD', key('pending')), in_flight = redis.call('ZCARD', key('running')),
  buffered = redis.call('ZCARD', key('ready')), evaluating = redis.call('SCARD', key('eval_open')),
  workers = workers(), running = list(running), sample = sample and cjson.decode(sample) or nil,
  recent_groups = newest('groups', RECENT_GROUPS), recent_steps = newest('steps', RECENT_STEPS),
  errors = newest('errors', RECENT_ERRORS),
})

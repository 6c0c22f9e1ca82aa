-- The trainer's operations. Each call carries two numbers. The term grows with each new trainer, so that
-- calls from a replaced one are refused. The serial counts one trainer's calls, so that a gap shows
-- when Redis has missed or forgotten one. The trainer then calls `restore`.

local function set_run(...)
  redis.call('HSET', key('run'), ...)
end

local function forget(ticket)
  vacate(ticket)
  redis.call('DEL', key('ticket', ticket.id))
end

local function write_prompt(prompt)
  redis.call('HSET', key('ticket', prompt.ticket), 'prompt_id', prompt.prompt_id, 'epoch', prompt.epoch, 'row', prompt.row)
  local names = {}
  for name in pairs(prompt.images) do names[#names + 1] = name end
  if #names > 0 then
    redis.call('HSET', key('ticket', prompt.ticket), 'row_images', table.concat(names, ' '))
    keep_images(table.concat(names, ' '))
  end
  return {id = prompt.ticket, evaluation = prompt.ticket < 0, prompt_id = prompt.prompt_id, epoch = prompt.epoch}
end

-- Delete the images that no ticket names any more.
local function free_images()
  local stored, named = redis.call('SMEMBERS', key('images')), {}
  if #stored == 0 then return end
  local function note(ids)
    for _, id in ipairs(ids) do
      for _, names in ipairs(redis.call('HMGET', key('ticket', id), 'row_images', 'group_images')) do
        for name in each_image(names) do named[name] = true end
      end
    end
  end
  for _, set in ipairs({'pending', 'running', 'ready', 'spent'}) do note(redis.call('ZRANGE', key(set), 0, -1)) end
  note(redis.call('SMEMBERS', key('eval_open')))
  for _, name in ipairs(stored) do
    if not named[name] then
      redis.call('DEL', key('image', name))
      redis.call('SREM', key('images'), name)
    end
  end
end

local function set_weights(a)
  local weights = cjson.decode(a.weights)
  set_run('weights', a.weights, 'lineage', weights.lineage, 'version', weights.version, 'path', weights.path,
    'last_flush', a.last_flush, 'sleep', a.sleep, 'lead', a.lead, 'published_at', now)
  return weights
end

local function announce(weights, flush)
  append('events', 'type', 'weight_version', 'version', weights.version, 'lineage', weights.lineage, 'path', weights.path)
  if flush then append('events', 'type', 'cache_flush', 'version', weights.version, 'lineage', weights.lineage) end
end

-- Become the run's trainer, unless a trainer with another `home` (host and run folder) still has the lease.
local function acquire(a)
  if run.format and tonumber(run.format) > a.format then return {format = tonumber(run.format)} end
  if a.term > 0 and tonumber(run.term or 0) > a.term then return {replaced = true} end
  if tonumber(run.trainer_deadline or 0) > now and run.home ~= a.home then
    return {holder = run.home, deadline = tonumber(run.trainer_deadline)}
  end
  local term = a.term > 0 and a.term or math.max(now, tonumber(run.term or 0) + 1)
  set_run('term', term, 'serial', a.serial, 'home', a.home, 'trainer_deadline', now + a.lease_ms)
  return {term = term}
end

-- Make Redis agree with the trainer, keeping every group and lease that is still good. A trainer's first call
-- starts or resumes the run, and any later one repairs it.
function ops.restore(a)
  local same_run = run.id == a.run.id
  local weights = set_weights(a)
  local same_lineage = same_run and run.lineage == weights.lineage
  local first = tonumber(run.restored) ~= a.term
  for field, value in pairs(a.run) do set_run(field, value) end
  set_run('term', a.term, 'restored', a.term, 'taken_at', now, 'trainer_deadline', now + a.run.lease_ms)
  if first then set_run('opened_after', a.run.taken, 'load_ms', 0) end
  redis.call('HDEL', key('run'), 'finished')
  if not same_lineage then redis.call('HDEL', key('run'), 'engine_ahead') end
  run.history = a.run.history
  if not same_run then
    redis.call('DEL', key('counts'), key('sample'))
    for _, stream in ipairs({'groups', 'events', 'prompts', 'steps', 'evals', 'errors'}) do
      redis.call('XTRIM', key(stream), 'MAXLEN', 0)
    end
  end

  -- An evaluation that is under way issues its unscored prompts again.
  for _, id in ipairs(redis.call('SMEMBERS', key('eval_open'))) do forget(read_ticket(id)) end
  redis.call('DEL', key('eval_open'), key('eval_pending'), key('eval_scores'))

  -- Forget each ticket that the trainer does not have open. A repair keeps the spent ones, which a resume may need.
  local open, was_pending = {}, {}
  for _, prompt in ipairs(a.prompts) do open[tostring(prompt.ticket)] = same_run end
  for _, set in ipairs({'pending', 'running', 'ready', 'spent'}) do
    for _, id in ipairs(redis.call('ZRANGE', key(set), 0, -1)) do
      local trained_here = set == 'spent' and not first and open[id] == nil
      if open[id] then
        was_pending[id] = set == 'pending'
      elseif not trained_here then
        forget(read_ticket(id))
      end
    end
  end
  redis.call('DEL', key('pending'), key('running'), key('ready'), key('skipped'), key('shares'))

  -- Each open ticket goes to `ready` if its group's versions are in the trainer's history, to `running`
  -- if a live worker still has its lease, and otherwise to `pending`.
  local kept = 0
  for _, prompt in ipairs(a.prompts) do
    local ticket = read_ticket(write_prompt(prompt).id)
    local score = ticket.lease and cohort_score(ticket.start_version, ticket.requeued)
    if ticket.end_version and tonumber(ticket.end_version) <= (a.lineages[ticket.origin] or -1)
        and redis.call('EXISTS', key('tokens', ticket.lease)) == 1 and keep_images(ticket.group_images) then
      redis.call('ZREM', key('spent'), ticket.id)
      redis.call('ZADD', key('ready'), score, ticket.id)
      kept = kept + 1
    elseif same_lineage and ticket.lease and redis.call('ZSCORE', key('workers'), ticket.worker)
        and redis.call('HGET', key('leases', ticket.worker), ticket.id) == ticket.lease then
      redis.call('ZADD', key('running'), score, ticket.id)
    elseif was_pending[tostring(ticket.id)] then
      redis.call('ZADD', key('pending'), ticket.id, ticket.id)
    else
      vacate(ticket)
      enqueue(ticket, ticket.lease and 'restored' or 'new')
    end
  end

  local event = not first and 'run_repaired' or (same_run or a.run.taken > 0) and 'run_resumed' or 'run_started'
  append('events', 'type', event, 'version', weights.version, 'lineage', weights.lineage, 'path', weights.path)
  if not first and weights.version > tonumber(run.version or -1) then announce(weights, a.last_flush == weights.version) end
  return {kept = kept, last_error = cursors('errors')[key('errors')]}
end

function ops.beat(a)
  set_run('trainer_deadline', now + a.lease_ms)
  return {}
end

function ops.issue(a)
  for _, prompt in ipairs(a.prompts) do enqueue(write_prompt(prompt), 'new') end
  return {}
end

-- A prompt that is already open starts again. The trainer sends such prompts only after Redis has lost some.
function ops.issue_evaluation(a)
  for _, prompt in ipairs(a.prompts) do
    vacate(read_ticket(prompt.ticket))
    redis.call('SADD', key('eval_open'), prompt.ticket)
    enqueue(write_prompt(prompt), 'new')
  end
  return {}
end

-- Whether some ticket counts as in flight although no worker holds its lease, so that it could never come back.
local function leases_lost()
  local in_flight = redis.call('ZCARD', key('running'))
    + redis.call('SCARD', key('eval_open')) - redis.call('ZCARD', key('eval_pending'))
  for _, worker in ipairs(redis.call('ZRANGE', key('workers'), 0, -1)) do
    in_flight = in_flight - redis.call('HLEN', key('leases', worker))
  end
  return in_flight > 0
end

function ops.evaluate(a)
  expire_workers()
  set_run('eval_version', a.version)
  local scores = redis.call('LRANGE', key('eval_scores'), 0, -1)
  redis.call('DEL', key('eval_scores'))
  if #scores > 0 then free_images() end
  return {
    scores = list(scores), open = redis.call('SCARD', key('eval_open')), leases_lost = leases_lost(),
    cursors = cursors('evals'),
  }
end

-- Count a set's groups by score: {start version, requeued, size} for each, as in buffer.policy.Cohort.
local function cohorts(set)
  local found, above = {}, '-inf'
  while true do
    local score = redis.call('ZRANGEBYSCORE', key(set), above, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
    if not score then return list(found) end
    found[#found + 1] = {math.floor(score / 2), score % 2 == 0, redis.call('ZCOUNT', key(set), score, score)}
    above = '(' .. score
  end
end

-- The hard staleness filter. It frees the slot of every group that started before `oldest`.
local function remove_late(oldest, drop)
  local cancelled = 0
  for _, set in ipairs({'running', 'ready'}) do
    for _, id in ipairs(redis.call('ZRANGEBYSCORE', key(set), '-inf', '(' .. cohort_score(oldest, true))) do
      local ticket = read_ticket(id)
      vacate(ticket)
      count(drop and 'dropped' or 'requeued')
      cancelled = cancelled + 1
      if drop then
        skip(ticket, 'stale', '')
      else
        redis.call('HSET', key('ticket', id), 'requeued', 1)
        enqueue(ticket, 'late')
      end
    end
  end
  if cancelled > 0 then append('events', 'type', 'groups_cancelled', 'version', run.version, 'groups', cancelled) end
end

-- Skip up to `most` buffered groups whose rewards are all equal (the set `flat`), to make room for new prompts.
-- Returns the tickets of those in which every episode had a score.
local function replace_zero_variance(most)
  local all_scored = {}
  for _, id in ipairs(most > 0 and redis.call('SPOP', key('flat'), most) or {}) do
    local ticket = read_ticket(id)
    if ticket.unscored == '0' then all_scored[#all_scored + 1] = tonumber(id) end
    vacate(ticket)
    count('replaced')
    skip(ticket, 'zero_variance', '')
  end
  return all_scored
end

-- Filter, hand over the skipped prompts, and describe what is left without loading any tokens.
function ops.survey(a)
  expire_workers()
  set_run('lead', a.lead)
  remove_late(a.oldest, a.drop)
  local all_alike = replace_zero_variance(a.replace)
  local skipped, errors = {}, {}
  for id, why in pairs(hash('skipped')) do skipped[#skipped + 1] = {tonumber(id), unpack(cjson.decode(why))} end
  redis.call('DEL', key('skipped'))
  for _, entry in ipairs(redis.call('XREVRANGE', key('errors'), '+', a.errors_after, 'COUNT', 10)) do
    local f = entry[2]
    if entry[1] ~= a.errors_after then table.insert(errors, 1, {entry[1], f[2], f[6], f[8]}) end
  end
  return {
    ready = cohorts('ready'), running = cohorts('running'), pending = redis.call('ZCARD', key('pending')),
    skipped = list(skipped), all_alike = list(all_alike), errors = list(errors),
    workers = redis.call('ZCARD', key('workers')),
    newest = newest_seen(), leases_lost = leases_lost(), load_seconds = (run.load_ms or 0) / 1000,
    cursors = cursors('groups', 'prompts', 'events', 'errors'),
  }
end

-- The first `want` tickets of a cohort. With `equal_last`, groups whose rewards are all equal are taken only if
-- there are too few others. The next survey can then replace those that were left.
local function first_ready(score, want, equal_last)
  local spare = equal_last and redis.call('SCARD', key('flat')) or 0
  local ids = redis.call('ZRANGEBYSCORE', key('ready'), score, score, 'LIMIT', 0, want + spare)
  for i = #ids, 1, -1 do
    if #ids > want and redis.call('SISMEMBER', key('flat'), ids[i]) == 1 then table.remove(ids, i) end
  end
  while #ids > want do table.remove(ids) end
  return ids
end

function ops.take(a)
  local keys, oldest = {}, a.step
  for _, cohort in ipairs(a.cohorts) do
    oldest = math.min(oldest, cohort[1])
    local score = cohort_score(cohort[1], cohort[2])
    for _, id in ipairs(first_ready(score, cohort[3], a.equal_last)) do
      redis.call('ZREM', key('ready'), id)
      redis.call('SREM', key('flat'), id)
      redis.call('ZADD', key('spent'), a.step, id)
      keys[#keys + 1] = key('tokens', redis.call('HGET', key('ticket', id), 'lease') or 'evicted')
    end
  end
  -- The trainer has been waiting since it published the step before. If that step is still training, it has not.
  local waited = run.taken == run.version and now - run.published_at or 0
  append('steps', 'step', a.step, 'staleness_max', a.step - 1 - oldest,
    'seconds', string.format('%.3f', (now - run.taken_at) / 1000), 'wait_seconds', string.format('%.3f', waited / 1000))
  set_run('taken', a.step, 'taken_at', now)
  return {keys = list(keys)}
end

-- Keep a trained group only while a resume from the last checkpoint could train on it again. With a checkpoint at
-- step 10, that is a group which was trained on after step 10, and was sampled by no version later than 10.
local function free_spent(checkpoint, version)
  local spent = redis.call('ZRANGEBYSCORE', key('spent'), '-inf', version, 'WITHSCORES')
  for i = 1, #spent, 2 do
    local id, step = spent[i], tonumber(spent[i + 1])
    local lease, end_version = unpack(redis.call('HMGET', key('ticket', id), 'lease', 'end_version'))
    if step <= checkpoint or tonumber(end_version or version) > checkpoint then
      redis.call('ZREM', key('spent'), id)
      redis.call('DEL', key('ticket', id), key('tokens', lease or 'evicted'))
    end
  end
  free_images()
end

function ops.publish(a)
  local weights = set_weights(a)
  if weights.version > tonumber(run.version) then announce(weights, a.last_flush == weights.version) end
  free_spent(a.checkpoint, weights.version)
  return {}
end

function ops.request_sleep()
  set_run('sleep', 1)
  append('events', 'type', 'sleep_requested', 'version', run.version, 'lineage', run.lineage)
  return {}
end

function ops.checkpointed(a)
  free_spent(a.checkpoint, tonumber(run.version))
  return {}
end

function ops.show(a)
  redis.call('SET', key('sample'), a.sample)
  return {}
end

function ops.overview()
  expire_workers()
  local counts = hash('counts')
  for name, value in pairs(counts) do counts[name] = tonumber(value) end
  return {workers = workers(), counts = counts, newest = newest_seen()}
end

function ops.finish()
  if not run.finished then
    free_spent(tonumber(run.version), tonumber(run.version))
    set_run('finished', append('events', 'type', 'run_finished', 'version', run.version, 'lineage', run.lineage))
  end
  return {}
end

-- The entry point: check the term and the serial, then run the operation.
local op, a = ARGV[2], cjson.decode(ARGV[3])
if op == 'acquire' then return cjson.encode(acquire(a)) end
if op == 'resign' then
  if tonumber(run.term) == a.term then set_run('trainer_deadline', 0) end
  return '{}'
end
local term, serial = tonumber(run.term or 0), tonumber(run.serial or 0)
if term > a.term then return cjson.encode({fault = 'replaced'}) end
-- Redis has lost data if it has no trainer, or if it is behind a call that it has already answered.
local lost = not run.term and 'empty' or (term < a.term or serial < a.confirmed) and 'behind' or nil
local in_order = term == a.term and serial == a.serial - 1
-- Only `restore` may skip numbers. Even it may not go back, as a call that was delayed on its way would.
if not (in_order or op == 'restore' and (term < a.term or serial < a.serial)) then
  return cjson.encode({fault = 'out_of_order', lost = lost})
end
set_run('serial', a.serial)
local reply = ops[op](a)
reply.lost = lost
return cjson.encode(reply)

-- Argo CD's health check for RLJob and RLSweep. It needs none of the libraries that Argo CD leaves closed.

local function describe(source)
  if source.message == nil or source.message == "" then
    return source.reason or source.phase or source.type
  end
  if source.reason == nil then
    return source.message
  end
  return source.reason .. ": " .. source.message
end

local function true_condition(status, wanted)
  for _, condition in ipairs(status.conditions or {}) do
    if condition.type == wanted and condition.status == "True" then
      return condition
    end
  end
  return nil
end

local status = obj.status
if status == nil or status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "Waiting for the operator to see this spec." }
end

if status.phase == "Running" then
  local trouble = true_condition(status, "EditRefused") or true_condition(status, "Degraded")
  if trouble ~= nil then
    return { status = "Degraded", message = describe(trouble) }
  end
end

local health_of_phase = { Running = "Healthy", Succeeded = "Healthy", Suspended = "Suspended", Failed = "Degraded" }
return { status = health_of_phase[status.phase or "Pending"] or "Progressing", message = describe(status) }

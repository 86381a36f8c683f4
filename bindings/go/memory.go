package libengine

// #include <libengine.h>
import "C"

// CachedTokens tells how many of a request's prompt tokens would come from the cache now, and how many it has.
func (engine *Engine) CachedTokens(options ...RequestOption) (cached, total uint64, err error) {
	var in inputs
	defer in.Unpin()
	raw := in.request(options)
	err = in.try(func(e errorOut) C.EngineStatus {
		return C.engine_cached_tokens(engine.handle, raw, (*C.uint64_t)(&cached), (*C.uint64_t)(&total), e)
	})
	return cached, total, err
}

// Unpin releases the prompt that a completed request with WithPin holds.
func (engine *Engine) Unpin(requestID uint64) error {
	return try(func(e errorOut) C.EngineStatus { return C.engine_unpin(engine.handle, C.uint64_t(requestID), e) })
}

// ClearCache drops all cached KV that no request, session or pin holds.
func (engine *Engine) ClearCache() error {
	return try(func(e errorOut) C.EngineStatus { return C.engine_clear_cache(engine.handle, e) })
}

// SetBudget changes the memory budgets while requests run. Either may be Unset.
func (engine *Engine) SetBudget(vramBytes, ramBytes uint64) error {
	return try(func(e errorOut) C.EngineStatus {
		return C.engine_set_budget(engine.handle, C.uint64_t(vramBytes), C.uint64_t(ramBytes), e)
	})
}

// SetLayerPriority keeps layers with a lower number on the device when not all fit.
func (engine *Engine) SetLayerPriority(first, count uint64, priority int32) error {
	return try(func(e errorOut) C.EngineStatus {
		return C.engine_set_layer_priority(engine.handle, C.uint64_t(first), C.uint64_t(count), C.int32_t(priority), e)
	})
}

// EvictLayers keeps layers in a tier or a slower one, whatever room there is.
func (engine *Engine) EvictLayers(first, count uint64, tier Tier) error {
	return try(func(e errorOut) C.EngineStatus {
		return C.engine_evict_layers(engine.handle, C.uint64_t(first), C.uint64_t(count), C.uint32_t(tier), e)
	})
}

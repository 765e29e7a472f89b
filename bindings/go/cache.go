package attn

import "libattn.invalid/attn/internal/sys"

// CacheDesc gives the memory and shape of a [Cache].
type CacheDesc struct {
	// Pages in the cache.
	NumPages int
	// Tokens in a page.
	PageSize int
	// Heads of K and V.
	KVHeads int
	// Values in a head of K.
	DimQK int
	// Values in a head of V. 0: DimQK.
	DimV int
	// With packed rows, K is pages of PageSize * RowFormat bytes, as Float8E4M3, and KVHeads is 1.
	// There is no V, and there are no scales. MLA's DimV is 512.
	RowFormat RowFormat
	// [NumPages, PageSize, KVHeads, DimQK]. Its type is the cache's.
	K Buffer
	// [NumPages, PageSize, KVHeads, DimV]. Absent where V is the first DimV values of K.
	V Buffer
	// Optional: one scale, or one for each head.
	KScale Buffer
	// Optional. Where V is part of K, the default is KScale.
	VScale Buffer
}

func (d *CacheDesc) lower(c *call) sys.Attn_cache_desc {
	s := alloc(c, sys.NewAttn_cache_desc, sys.DeleteAttn_cache_desc)
	s.SetNum_pages(c.int32("num_pages", d.NumPages))
	s.SetPage_size(c.int32("page_size", d.PageSize))
	s.SetKv_heads(c.int32("kv_heads", d.KVHeads))
	s.SetDim_qk(c.int32("dim_qk", d.DimQK))
	s.SetDim_v(c.int32("dim_v", d.DimV))
	s.SetRow_format(c.int32("row_format", int(d.RowFormat)))
	c.pages("k", d.K, anyType, s.SetK, s.SetK_bytes,
		s.SetK_page_stride, s.SetK_token_stride, s.SetK_head_stride)
	s.SetDtype(int(d.K.dtype))
	c.pages("v", d.V, d.K.dtype, s.SetV, s.SetV_bytes,
		s.SetV_page_stride, s.SetV_token_stride, s.SetV_head_stride)
	c.array("k_scale", d.KScale, F32, s.SetK_scale, s.SetK_scale_bytes)
	c.array("v_scale", d.VScale, F32, s.SetV_scale, s.SetV_scale_bytes)
	return s
}

// Cache is a view of one layer's paged K and V. It keeps their host memory alive.
type Cache struct {
	handle *handle
	onGPU  bool
}

// NewCache makes a view of the caller's K and V.
func (b *Backend) NewCache(desc CacheDesc) (*Cache, error) {
	c := call{onGPU: b.onGPU()}
	defer c.release()
	backend, lowered := c.use("backend", b.handle), desc.lower(&c)
	var address uintptr
	err := c.invoke(func() int { return sys.Attn_cache_create(backend, lowered, &address) })
	if err != nil {
		return nil, err
	}
	cache := &Cache{handle: newHandle(address, sys.Attn_cache_destroy), onGPU: c.onGPU}
	c.keepPins(cache.handle)
	return cache, nil
}

// Close releases the view. It frees no device memory.
func (cache *Cache) Close() error { return cache.handle.close() }

// Write stores new K and V in their slots, divided by the cache's scales. FP8 stores saturate.
func (cache *Cache) Write(args WriteArgs, stream Stream) error {
	return enqueue(cache, sys.Attn_cache_write, args.lower, stream)
}

// Gather copies a run of each request's keys out of their pages, multiplied by the cache's scales.
func (cache *Cache) Gather(args GatherArgs, stream Stream) error {
	return enqueue(cache, sys.Attn_cache_gather, args.lower, stream)
}

// Copy copies K and V within the cache. A pair may overwrite the source of an earlier pair, but not
// the source or the destination of a later one.
func (cache *Cache) Copy(args CopyArgs, stream Stream) error {
	return enqueue(cache, sys.Attn_cache_copy, args.lower, stream)
}

func enqueue[Args any](cache *Cache, function func(uintptr, Args, uintptr) int,
	lower func(*call) Args, stream Stream) error {
	c := call{onGPU: cache.onGPU}
	defer c.release()
	address, args := c.use("cache", cache.handle), lower(&c)
	return c.invoke(func() int { return function(address, args, uintptr(stream)) })
}

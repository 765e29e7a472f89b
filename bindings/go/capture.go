package attn

import "libattn.invalid/attn/internal/sys"

// CaptureDesc says where [Plan.Capture] writes, and how much.
type CaptureDesc struct {
	// The file is replaced whole, or not at all.
	Path string
	// Also records the call's tensors: what it read, and its results.
	Tensors bool
}

func (d *CaptureDesc) lower(c *call) sys.Attn_capture_desc {
	s := alloc(c, sys.NewAttn_capture_desc, sys.DeleteAttn_capture_desc)
	s.SetPath(c.text("path", d.Path))
	s.SetTensors(flag(d.Tensors))
	return s
}

// Capture writes a run and its batch to a file, for attn replay. Call it after [Plan.Run], with the
// same arguments. It waits for the stream.
func (p *Plan) Capture(cache *Cache, batch Batch, args RunArgs, desc CaptureDesc, stream Stream) error {
	c := call{onGPU: p.onGPU}
	defer c.release()
	memory, err := args.Workspace.take(&c)
	if err != nil {
		return err
	}
	plan, requests, run := c.use("plan", p.handle), batch.lower(&c), args.lower(&c, p, memory)
	file := desc.lower(&c)
	var pages uintptr
	if cache != nil {
		pages = c.use("cache", cache.handle)
	}
	return c.invoke(func() int {
		return sys.Attn_capture(plan, pages, requests, run, file, uintptr(stream))
	})
}

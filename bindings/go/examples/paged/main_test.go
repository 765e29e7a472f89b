package main

import (
	"testing"

	"libattn.invalid/attn"
)

func runOn(t *testing.T, device attn.DeviceType) {
	count, err := attn.DeviceCount(device)
	if err == nil && count == 0 {
		t.Skipf("there is no %v device", device)
	}
	if err := run(device); err != nil {
		t.Fatal(err)
	}
}

func TestExampleOnCPU(t *testing.T)  { runOn(t, attn.CPU) }
func TestExampleOnCUDA(t *testing.T) { runOn(t, attn.CUDA) }

package main

// A stand-in for a model and its server: two requests that advance together, with made-up Q, K and
// V, and a naive attention to check results against.

import (
	"math"
	"math/rand/v2"

	"libattn.invalid/attn"
)

const (
	requests  = 2
	qHeads    = 8
	kvHeads   = 2
	dim       = 128
	pageSize  = 16
	promptLen = 40
	maxLen    = 64
)

// The requests take pages in turn.
var pageTable = []int32{0, 2, 4, 6, 1, 3, 5, 7}

type token struct {
	slot    int32
	q, k, v []attn.BFloat16
}

var sequences = makeSequences()

func makeSequences() (all [requests][maxLen]token) {
	random := rand.New(rand.NewPCG(1, 2))
	normal := func(heads int) []attn.BFloat16 {
		values := make([]attn.BFloat16, heads*dim)
		for i := range values {
			values[i] = attn.BFloat16(math.Float32bits(float32(random.NormFloat64())) >> 16)
		}
		return values
	}
	for r := range requests {
		for p := range maxLen {
			slot := pageTable[(r*maxLen+p)/pageSize]*pageSize + int32(p%pageSize)
			all[r][p] = token{slot, normal(qHeads), normal(kvHeads), normal(kvHeads)}
		}
	}
	return all
}

// inputs are those of a step in which every request has the positions from first to before end.
type inputs struct {
	first, end              int
	q, k, v                 []attn.BFloat16
	slots, qOffsets, kvLens []int32
}

func newInputs(first, end int) *inputs {
	in := &inputs{first: first, end: end, qOffsets: []int32{0}}
	for r := range requests {
		for _, t := range sequences[r][first:end] {
			in.q, in.k, in.v = append(in.q, t.q...), append(in.k, t.k...), append(in.v, t.v...)
			in.slots = append(in.slots, t.slot)
		}
		in.qOffsets = append(in.qOffsets, int32(len(in.slots)))
		in.kvLens = append(in.kvLens, int32(end))
	}
	return in
}

// largestError returns the largest relative error of a token in out.
func (in *inputs) largestError(out []attn.BFloat16) (worst float64) {
	for r := range requests {
		for p := in.first; p < in.end; p++ {
			var difference, norm float64
			for h := range qHeads {
				for i, want := range attend(sequences[r][:p+1], h) {
					difference += math.Pow(widen(out[i])-want, 2)
					norm += want * want
				}
				out = out[dim:]
			}
			worst = max(worst, math.Sqrt(difference/norm))
		}
	}
	return worst
}

// attend returns one head of the last token's attention.
func attend(tokens []token, head int) (out [dim]float64) {
	q, kv := tokens[len(tokens)-1].q[head*dim:], head/(qHeads/kvHeads)*dim
	total := 0.0
	for _, t := range tokens {
		score := 0.0
		for i := range dim {
			score += widen(q[i]) * widen(t.k[kv+i])
		}
		weight := math.Exp(score / math.Sqrt(dim))
		total += weight
		for i := range dim {
			out[i] += weight * widen(t.v[kv+i])
		}
	}
	for i := range dim {
		out[i] /= total
	}
	return out
}

func widen(value attn.BFloat16) float64 {
	return float64(math.Float32frombits(uint32(value) << 16))
}

//! A stand-in for a model and its server: two requests that advance together, with made-up Q, K
//! and V, and a naive attention to check results against.

use std::ops::Range;

use half::bf16;
use libattn::PlanDesc;

pub const REQUESTS: usize = 2;
pub const Q_HEADS: usize = 8;
pub const KV_HEADS: usize = 2;
pub const DIM: usize = 128;
pub const PAGE_SIZE: usize = 16;
pub const PROMPT_LEN: usize = 40;
pub const MAX_LEN: usize = 64;
pub const PAGES: usize = REQUESTS * MAX_LEN / PAGE_SIZE;
/// The requests take pages in turn.
pub const PAGE_TABLE: [i32; PAGES] = [0, 2, 4, 6, 1, 3, 5, 7];

pub fn plan_desc(max_query_len: usize) -> PlanDesc<'static> {
    PlanDesc {
        q_heads: Q_HEADS,
        kv_heads: KV_HEADS,
        dim_qk: DIM,
        page_size: PAGE_SIZE,
        causal: true,
        max_requests: REQUESTS,
        max_tokens: REQUESTS * max_query_len,
        max_query_len,
        max_kv_len: MAX_LEN,
        ..Default::default()
    }
}

#[derive(Clone, Copy)]
enum Role {
    Q,
    K,
    V,
}

/// One head of one token: pseudo-random values in [-2, 2) that bf16 holds exactly.
fn head(role: Role, request: usize, position: usize, head: usize) -> [f64; DIM] {
    let mut state =
        (((role as usize * REQUESTS + request) * MAX_LEN + position) * Q_HEADS + head) as u64;
    std::array::from_fn(|_| {
        state = (state ^ (state >> 29)).wrapping_mul(6364136223846793005).wrapping_add(1);
        f64::from((state >> 56) as i8) / 64.0
    })
}

/// The inputs of a step in which every request has the same new positions.
pub struct Inputs {
    pub q: Vec<bf16>,
    pub k: Vec<bf16>,
    pub v: Vec<bf16>,
    pub slots: Vec<i32>,
    pub q_offsets: Vec<i32>,
    pub kv_lens: Vec<i32>,
    tokens: Vec<(usize, usize)>,
}

impl Inputs {
    pub fn new(positions: Range<usize>) -> Self {
        let tokens: Vec<_> =
            (0..REQUESTS).flat_map(|r| positions.clone().map(move |p| (r, p))).collect();
        let tensor = |role, heads| {
            let rows =
                tokens.iter().flat_map(|&(r, p)| (0..heads).map(move |h| head(role, r, p, h)));
            rows.flatten().map(bf16::from_f64).collect()
        };
        let slot = |&(r, p): &(usize, usize)| {
            PAGE_TABLE[(r * MAX_LEN + p) / PAGE_SIZE] * PAGE_SIZE as i32 + (p % PAGE_SIZE) as i32
        };
        Self {
            q: tensor(Role::Q, Q_HEADS),
            k: tensor(Role::K, KV_HEADS),
            v: tensor(Role::V, KV_HEADS),
            slots: tokens.iter().map(slot).collect(),
            q_offsets: (0..=REQUESTS).map(|r| (r * positions.len()) as i32).collect(),
            kv_lens: vec![positions.end as i32; REQUESTS],
            tokens,
        }
    }

    /// Returns the largest relative error of a token, and panics if it is more than bf16 allows.
    pub fn check(&self, out: &[bf16]) -> f64 {
        assert_eq!(out.len(), self.q.len());
        let mut worst = 0f64;
        for (&(r, p), row) in self.tokens.iter().zip(out.chunks(Q_HEADS * DIM)) {
            let (mut difference, mut norm) = (0.0, 0.0);
            for (want, got) in (0..Q_HEADS).flat_map(|h| attend(r, p, h)).zip(row) {
                difference += (got.to_f64() - want).powi(2);
                norm += want * want;
            }
            let error = (difference / norm).sqrt();
            assert!(error < 5e-3, "request {r}, position {p}: relative error {error:.1e}");
            worst = worst.max(error);
        }
        worst
    }
}

fn attend(request: usize, position: usize, q_head: usize) -> [f64; DIM] {
    let q = head(Role::Q, request, position, q_head);
    let kv_head = q_head / (Q_HEADS / KV_HEADS);
    let (mut out, mut total) = ([0.0; DIM], 0.0);
    for key in 0..=position {
        let k = head(Role::K, request, key, kv_head);
        let score: f64 = q.iter().zip(k).map(|(q, k)| q * k).sum();
        let weight = (score / (DIM as f64).sqrt()).exp();
        total += weight;
        for (out, v) in out.iter_mut().zip(head(Role::V, request, key, kv_head)) {
            *out += weight * v;
        }
    }
    out.map(|sum| sum / total)
}

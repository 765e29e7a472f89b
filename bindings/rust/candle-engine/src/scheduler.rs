//! Chooses the tokens of each step, and hands out the cache's pages.

use std::collections::VecDeque;

use anyhow::{Result, ensure};

use crate::Limits;

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    pub stop_token: Option<u32>,
}

impl Request {
    pub fn longest(&self) -> usize {
        self.prompt.len() + self.max_new_tokens
    }
}

/// One step's input. `T` is a vector on the host, and then a tensor.
#[derive(Debug, Default)]
pub struct Batch<T> {
    // For each token:
    pub tokens: T,
    pub positions: T,
    pub slots: T,
    // For each request:
    pub q_offsets: T,
    pub kv_lens: T,
    pub last_rows: T,
    pub page_table: T,
}

struct Running {
    index: usize,
    /// The prompt, and then the answer so far.
    tokens: Vec<u32>,
    cached: usize,
    pages: Vec<usize>,
}

pub struct Scheduler<'a> {
    limits: Limits,
    requests: &'a [Request],
    waiting: VecDeque<usize>,
    /// Oldest first, so those that decode come before those that still prefill.
    running: Vec<Running>,
    free_pages: Vec<usize>,
    answers: Vec<Vec<u32>>,
}

impl<'a> Scheduler<'a> {
    pub fn new(limits: Limits, requests: &'a [Request]) -> Result<Self> {
        let room = limits.length.min(limits.pages * limits.page_size);
        for request in requests {
            ensure!(!request.prompt.is_empty(), "a prompt is empty");
            ensure!(request.max_new_tokens > 0, "a request asks for no tokens");
            ensure!(request.longest() <= room, "a request is longer than {room} tokens");
        }
        Ok(Self {
            limits,
            requests,
            waiting: (0..requests.len()).collect(),
            running: Vec::new(),
            free_pages: (0..limits.pages).collect(),
            answers: vec![Vec::new(); requests.len()],
        })
    }

    /// A request starts once it can have all the pages that it may need, so none is ever evicted.
    fn admit(&mut self) {
        while let Some(&index) = self.waiting.front() {
            let request = &self.requests[index];
            let needed = request.longest().div_ceil(self.limits.page_size);
            if self.running.len() == self.limits.requests || needed > self.free_pages.len() {
                break;
            }
            let pages = self.free_pages.split_off(self.free_pages.len() - needed);
            self.running.push(Running { index, tokens: request.prompt.clone(), cached: 0, pages });
            self.waiting.pop_front();
        }
    }

    /// The next step, or `None` when all requests are done. A long prompt is spread over several.
    pub fn next_batch(&mut self) -> Option<Batch<Vec<i64>>> {
        self.admit();
        let page_size = self.limits.page_size;
        let mut batch = Batch { q_offsets: vec![0], ..Default::default() };
        for request in &mut self.running {
            let room = self.limits.tokens - batch.tokens.len();
            if room == 0 {
                break;
            }
            let end = request.tokens.len().min(request.cached + room);
            for position in request.cached..end {
                let slot = request.pages[position / page_size] * page_size + position % page_size;
                batch.tokens.push(request.tokens[position].into());
                batch.positions.push(position as i64);
                batch.slots.push(slot as i64);
            }
            request.cached = end;
            batch.q_offsets.push(batch.tokens.len() as i64);
            batch.kv_lens.push(end as i64);
            batch.last_rows.push(batch.tokens.len() as i64 - 1);
            batch.page_table.extend(request.pages.iter().map(|&page| page as i64));
            batch.page_table.resize(batch.kv_lens.len() * self.limits.columns(), -1);
        }
        (!batch.tokens.is_empty()).then_some(batch)
    }

    /// Takes the model's next token for each request of the last batch.
    pub fn accept(&mut self, next_tokens: &[u32]) {
        let mut next_tokens = next_tokens.iter();
        self.running.retain_mut(|running| {
            let next = next_tokens.next().filter(|_| running.cached == running.tokens.len());
            let Some(&token) = next else { return true };
            running.tokens.push(token);
            let request = &self.requests[running.index];
            let done =
                running.tokens.len() == request.longest() || request.stop_token == Some(token);
            if done {
                self.answers[running.index] = running.tokens.split_off(request.prompt.len());
                self.free_pages.append(&mut running.pages);
            }
            !done
        });
    }

    pub fn into_answers(self) -> Vec<Vec<u32>> {
        self.answers
    }
}

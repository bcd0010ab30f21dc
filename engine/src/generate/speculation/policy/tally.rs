//! A mean that forgets.

/// The ratio of two sums, in which older samples count for less.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    sum: f64,
    weight: f64,
}

impl Tally {
    pub fn add(&mut self, amount: f64, weight: f64) {
        self.sum += amount;
        self.weight += weight;
    }

    /// Keeps this `share` of all samples so far.
    pub fn fade(&mut self, share: f64) {
        self.sum *= share;
        self.weight *= share;
    }

    pub fn mean(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }

    /// The mean, with a `prior` that counts as much as samples of this `weight`.
    pub fn mean_with(&self, prior: f64, weight: f64) -> f64 {
        (self.sum + prior * weight) / (self.weight + weight)
    }
}

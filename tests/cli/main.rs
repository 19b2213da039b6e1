//! Behaviour of the real binary, on data that the tests generate.

mod audit;
mod datasets;
mod downloads;
mod drawings;
mod finetune;
mod gpu;
mod groups;
mod images;
mod library;
mod migration;
mod networks;
mod outputs;
mod research;
mod results;
mod runs;
mod scores;
mod server;
mod settings;
mod sources;
mod splits;
mod support;
mod system;

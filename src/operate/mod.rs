//! The actions that an operator can take on a running deployment, and the reports that they return.

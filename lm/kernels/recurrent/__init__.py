"""Recurrent layers on prefix trees and while decoding, and a CPU's kernel for the commonest."""

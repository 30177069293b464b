#pragma once
enum { PLACEHOLDER };
